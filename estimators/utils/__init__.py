"""Functions and base classes that several stages share. No stage is registered here."""
