"""On-policy distillation as a stage of one's own: `estimator=examples/distil.py:distil teacher=NAME`."""

import credit


@credit.stage("baseline", needs=["logprobs", "teacher_logprobs"], needs_reward=False)
def distil(rollouts, so_far):
    return rollouts.signals["teacher_logprobs"] - rollouts.signals["logprobs"]
