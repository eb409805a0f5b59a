"""Runs a Hugging Face model quickly: forward passes, the KV cache, packing, the critic and the optimiser."""
