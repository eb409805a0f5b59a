"""In every chain of two built-in stages that is accepted without a warning, both stages count."""

import random
from functools import cache

import pytest
import torch

from credit import Chain, CreditError, estimate
from credit.core.errors import warn_once
from credit.core.stages import KINDS, Stage
from tests.estimators.test_every_stage import BUILT_IN, complete, random_lists

# Settings under which a stage acts on the small batches here.
ACTIVE = {
    "clip_outcome": "limit=0.7",
    "ares": "words=['1', '2', '3'], window=1, threshold=0.5",
    "mix": "shap=0.3, attention=0.3",
    "fspo": "threshold=0.7, repeated=all",
    "d3s": "responses=0.9, tokens=0.9",
    "spans": "repeated=all",
    "preplan_anchor": "horizon_lo=1",
    "hicra": "phrases=['1', '3']",
    "gtpo_conflict": "entropy_threshold=None",
    "rank_grpo": "delimiter='2', items=3",
    "overlong": "buffer=10",
    "dpo_reward": "beta=0.5",
    "noisy_forward": "fn=0.1",
    "noisy_backward": "fp=0.1",
    "passk": "threshold=0.5",
    "answer_progress": "segments=tokens, every=2",
}


@cache
def build(name):
    stage = Stage.build(f"{name}({ACTIVE.get(name, '')})")
    if name in ("ktae", "thr", "rlmec", "entropy_gtpo", "grpo_s", "decs"):
        stage = stage(threshold=0.5)
    if name == "effective_rank":  # it gives no bonus before it has seen a batch
        stage.load_state_dict({"means": torch.full((3,), 0.1)})
    if name == "control_variate":  # it is GRPO until its effects have explained the rewards
        stage.load_state_dict({"moments": torch.full((3, 3), 1e4).double(), "counts": torch.zeros(2)})
    if name == "dcpo":  # a prompt's first visit is GRPO's
        stage.update(estimate(complete(random_lists(0, shortest=4, gaps=True, groups=(5, 4, 6, 1)), name), "grpo"))
    return stage


@cache
def batches():
    """With binary rewards, with some between 0 and 1, and with any."""
    made = []
    for seed, draw in enumerate([lambda rng: rng.randint(0, 1), lambda rng: rng.random(), lambda rng: rng.gauss(0, 2)]):
        lists = random_lists(seed, shortest=4, gaps=True, groups=(5, 4, 6, 1))
        rng = random.Random(seed)
        lists["rewards"] = [draw(rng) for _ in lists["rewards"]]
        if seed == 2:  # so that `confidence` gives outcomes on both sides of the threshold
            lists["logprobs"] = [[value + 1 for value in row] for row in lists["logprobs"]]
        rollouts = complete(lists, "grpo")
        rollouts = rollouts.with_signals(turn_v=rollouts.signals["values"])
        annotations = [{"phrases": [("1", 1), ("2", 0), ("3", 0.6), ("4", 1)]}] * len(rollouts)
        for name in BUILT_IN:
            needs = {need.name for need in Chain(build(name)).needs} - rollouts.signals.keys()
            rollouts = rollouts.with_signals(**dict.fromkeys(needs, rollouts.response_ids / 7))
        references = [[rng.gauss(0, 1)] for _ in lists["rewards"]]
        rollouts = rollouts.with_columns(**{"reward/right": [rng.random() for _ in references]})
        made.append(rollouts.with_columns(reference_rewards=references, annotations=annotations))
    return made


@cache
def credit_of(chain, index):
    """None if the chain refuses that batch."""
    try:
        credit = estimate(batches()[index], chain)
    except CreditError:
        return None
    return torch.stack([credit.advantages, credit.loss_mask.float()])


def without(chain, stage):
    """A baseline is replaced by another."""
    rest = [other for other in chain.stages if other is not stage]
    if stage.kind != "baseline":
        return Chain(*rest)
    default = Chain(*rest)
    return default if default != chain else None


@pytest.mark.integration
@pytest.mark.parametrize("first", BUILT_IN)
def test_removing_either_stage_changes_the_credit(first, caplog):
    order = list(KINDS)
    idle = []
    for second in BUILT_IN:
        pair = build(first), build(second)
        kinds = [stage.kind for stage in pair]
        if first == second or order.index(kinds[0]) > order.index(kinds[1]) or kinds == ["baseline"] * 2:
            continue
        # A z-score would hide any change to two-valued outcomes.
        chain = Chain(*pair, "dr_grpo") if kinds == ["outcome"] * 2 else Chain(*pair)
        warn_once.cache_clear()
        caplog.clear()
        results = {index: credit_of.__wrapped__(chain, index) for index in range(len(batches()))}
        accepted = {index: result for index, result in results.items() if result is not None}
        if not accepted or caplog.records:
            continue
        for stage in pair:
            simpler = without(chain, stage)
            acts_through_learning = second == "turn_q" and stage is pair[0]
            if simpler is None or acts_through_learning:
                continue
            others = {index: credit_of(simpler, index) for index in accepted}
            if all(other is not None and torch.allclose(other, accepted[i], atol=1e-5) for i, other in others.items()):
                idle.append(f"{stage.name} in {first} | {second}")
    assert not idle, "; ".join(idle)
