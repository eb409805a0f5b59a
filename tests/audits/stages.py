"""A user's own stage, which is wrong in a way that an audit must expose."""

import credit


@credit.stage("modifier")
def sign_flipped(rollouts, so_far):
    return -so_far.advantages
