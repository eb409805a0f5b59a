"""Scores responses with reward functions and reward models."""
