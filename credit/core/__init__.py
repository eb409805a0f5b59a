"""Types, chains and objectives. Imports nothing else of the project."""
