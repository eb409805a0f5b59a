"""What holds for all the papers' objectives."""

import math

import pytest

from credit import Clip, Objective
from credit.core.recipes import recipes
from tests.estimators.objectives.helpers import loss_and_gradient, off_policy

# They read more than a token's own values.
TESTED_APART = {"split_clip", "distill", "aligndistil", "troll", "otr", "pacs", "p3o"}


@pytest.mark.parametrize("name", [name for name, cls in Objective.registry.classes().items() if cls.same_on_policy])
def test_on_policy_they_coincide_and_off_it_they_do_not(name):
    def gap(credit):
        _, gradient = loss_and_gradient(objective, credit)
        _, clip_gradient = loss_and_gradient(Clip(objective.aggregation), credit)
        return (gradient - clip_gradient).abs().max()

    objective = Objective.build(name)
    assert gap(off_policy(0, drift=0)) < 1e-12
    assert gap(off_policy(0)) > 1e-3


@pytest.mark.parametrize(
    "name",
    sorted({recipe.settings.get("objective", "clip") for recipe in recipes().values()} - TESTED_APART),
)
def test_a_wild_ratio_gives_a_finite_loss(name):
    credit = off_policy(0, drift=200)
    loss, gradient = loss_and_gradient(Objective.build(name), credit)
    assert math.isfinite(loss)
    assert gradient.isfinite().all()
