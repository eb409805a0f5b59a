"""Measures credit against the truth, and against what people marked."""
