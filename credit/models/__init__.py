"""Hugging Face models as policies and critics: sampling, scoring and the layout of batches."""
