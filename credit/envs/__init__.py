"""Multi-turn episodes in an environment."""
