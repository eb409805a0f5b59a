"""The parts of `credit.trl` and `credit.verl`. A host is another trainer, inside which a chain runs."""
