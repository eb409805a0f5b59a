import math

import pytest
import torch

import credit
from credit import CreditError, Rollouts
from credit.views.comparison import agreement
from tests.helpers import random_lists


def test_agreement_against_scipy_and_counts_by_hand():
    from scipy.stats import pearsonr

    first, second = torch.tensor([[5.0, -4, 0, 1, 1, 1, 1, 1, 1, -1], [9.0, 1, 2, 0, 1, 1, 1, 1, 1, 1]]).double()
    expected = {"correlation": pearsonr(first, second)[0], "sign_agreement": 6 / 8, "top_overlap": 1 / 2}
    assert agreement(first, second) == pytest.approx(expected)
    flat = agreement(first, torch.ones(10).double())
    assert math.isnan(flat["correlation"])
    assert flat["top_overlap"] == pytest.approx(0.2), "a flat estimator overlaps by chance"


def test_compare_tabulates_and_checks_everything_first():
    rollouts = Rollouts.from_lists(**random_lists(0))
    calls = []

    @credit.stage("modifier")
    def flipped(rollouts, so_far):
        calls.append(1)
        return -so_far.advantages

    with pytest.raises(CreditError, match="thr reads a model"):
        credit.compare(rollouts, [flipped, "thr"])
    assert not calls
    compared = credit.compare(rollouts, ["grpo", flipped, "entropy_forks", credit.estimate(rollouts)])
    assert compared.table.loc["flipped"].tolist()[:3] == pytest.approx([-1, 0, 1])
    assert compared.table.loc["given"].tolist()[:3] == pytest.approx([1, 1, 1])
    assert compared.table.loc["entropy_forks", "sparsity"] == pytest.approx(0.8, abs=0.02)
    assert len(compared.pairs) == 6
    assert compared.to_frame()["flipped"].tolist() == (-compared.to_frame()["grpo"]).tolist()
    for estimators, message in (
        ("grpo", "as a list"),
        (["grpo"] * 2, "one name"),
        ([credit.estimate(rollouts[:3])], "other"),
    ):
        with pytest.raises(CreditError, match=message):
            credit.compare(rollouts, estimators)
