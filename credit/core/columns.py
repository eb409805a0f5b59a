"""The names of the columns of `Rollouts` that the library itself writes."""

# Scores on parts of a response, as a reward function returned them.
ANNOTATIONS = "annotations"

# For an episode: what `reset` was given; "finished", "cut off" or "failed"; and the environment's error, if any.
EPISODE_START = "episode_start"
EPISODE_ENDING = "episode_ending"
EPISODE_ERROR = "episode_error"

# Of a held-out prompt, if there are several sets of them: the name of its set.
EVAL_SET = "eval_set"
# The setting `system_prompt`, which goes before the prompts that have no system message of their own.
SYSTEM_PROMPT = "default_system_prompt"
