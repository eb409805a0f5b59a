"""Training on preference pairs: DPO and its token-level variants."""
