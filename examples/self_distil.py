"""Self-distillation as a stage of one's own. The policy, having read the column `solution`, is the teacher."""

import credit

informed = credit.teacher_signal(lambda example, group: f"{example['prompt']} {example['solution']}")


@credit.stage("baseline", needs=["logprobs", informed], needs_reward=False)
def self_distil(rollouts, so_far):
    return rollouts.signals["teacher_logprobs"] - rollouts.signals["logprobs"]
