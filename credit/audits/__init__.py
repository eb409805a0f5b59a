"""Measures credit against the ground truth, and against the errors that people marked."""
