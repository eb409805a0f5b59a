import itertools
import random

import pytest
from scipy.stats import fisher_exact

from credit import CreditError, estimate
from credit.estimators import GRPO, KTAE
from credit.estimators.ktae import fisher_p
from tests.helpers import batch, close, padded, random_lists, reference_cases, seeds


def bonus(lists, estimator="ktae"):
    return estimate(batch(**lists), estimator).details["ktae_bonus"]


@pytest.mark.parametrize("right", range(1, 9))
def test_fisher_p_is_scipys_for_every_table_of_sixteen(right):
    wrong = 16 - right
    for a, b in itertools.product(range(right + 1), range(wrong + 1)):
        expected = fisher_exact([[a, b], [right - a, wrong - b]]).pvalue
        assert fisher_p(a, b, right, wrong) == pytest.approx(expected, abs=1e-12)
        assert (fisher_p(a, b, right, wrong) == 1) == (expected > 1 - 1e-9)


@seeds
def test_the_bonus_is_bounded_and_odd_and_follows_only_the_split(seed):
    lists = random_lists(seed)
    rollouts = batch(**lists)
    shift = estimate(rollouts, "ktae(top=0.3)").advantages - estimate(rollouts, "grpo").advantages
    assert 0 < shift.abs().max() <= 0.3 + 1e-6
    close(bonus(lists | {"rewards": [1 - reward for reward in lists["rewards"]]}), -bonus(lists))
    close(bonus(lists | {"rewards": [5 + 2 * reward for reward in lists["rewards"]]}), bonus(lists))
    noisy = [reward + 0.01 * row for row, reward in enumerate(lists["rewards"])]
    close(bonus(lists | {"rewards": noisy}, "ktae(threshold=0.5)"), bonus(lists))


@seeds
def test_the_bonus_belongs_to_an_id_wherever_it_stands(seed):
    lists = random_lists(seed)
    shuffled = lists | {"responses": [random.Random(seed).sample(row, len(row)) for row in lists["responses"]]}
    seen = {}
    for version in (lists, shuffled):
        for response, group, row in zip(version["responses"], lists["groups"], bonus(version).tolist(), strict=True):
            for token, value in zip(response, row, strict=False):
                assert seen.setdefault((group, token), value) == pytest.approx(value, abs=1e-6)


def test_no_bonus_for_an_id_in_every_response_or_on_the_zero_list():
    lists = {"responses": [[1, 1, 1, 2], [1, 3]], "rewards": [1, 0], "groups": [0, 0]}
    close(bonus(lists), [[0, 0, 0, 1], [0, -1]])
    close(bonus(lists, "ktae(zero_token_ids=[3])"), [[0, 0, 0, 1], [0, 0]])


def test_refuses_to_guess_a_threshold():
    with pytest.raises(CreditError, match=r"15 values.*ktae\(threshold=0.5\)"):
        bonus(random_lists(0, binary=False))


@reference_cases("ktae")
def test_matches_the_reference(case):
    params = dict(case["params"])
    expected = case["expected"]
    credit = estimate(batch(**case["inputs"]), GRPO(eps=params.pop("eps")) | KTAE(**params, threshold=0))
    close(credit.advantages, expected["advantages_exact_fisher"], atol=case["atol"])
    unaffected = padded(expected["rounding_sensitive"]) == 0
    close(credit.advantages[unaffected], padded(expected["advantages"])[unaffected], atol=case["atol"])
