"""The RL trainer: its settings, its loop and its run folder."""
