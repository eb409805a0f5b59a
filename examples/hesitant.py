"""A stage of one's own. Every host takes it as `tempo | examples/hesitant.py:hesitant`."""

from torch import Tensor

import credit


@credit.stage("modifier", needs=["entropy"])
def hesitant(rollouts: credit.Rollouts, so_far: credit.Credit, strength: float = 0.5) -> Tensor:
    """More credit where the policy was unsure."""
    return so_far.advantages * (1 + strength * rollouts.signals["entropy"])
