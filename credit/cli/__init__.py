"""The `credit` command."""

from credit.cli.commands import main

__all__ = ["main"]
