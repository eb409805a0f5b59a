"""Generates responses: the `Sampler` protocol, and the built-in sampler."""
