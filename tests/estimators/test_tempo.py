from collections import defaultdict
from statistics import fmean

from credit import estimate
from tests.estimators.helpers import check_baseline_case
from tests.helpers import batch, close, random_lists, reference_cases, seeds


@seeds
def test_equals_the_definition(seed):
    lists = random_lists(seed, binary=False, shortest=0)
    rows = list(zip(lists["responses"], lists["rewards"], lists["groups"], strict=True))

    def value(prefix, group):
        return fmean(r for response, r, g in rows if g == group and response[: len(prefix)] == prefix)

    values = [[value(response[:t], group) for t in range(len(response) + 1)] for response, _, group in rows]
    credit = estimate(batch(**lists), "tempo")
    close(credit.details["prefix_value"], [row[1:] for row in values])
    close(credit.details["td"], [[row[t + 1] - row[t] for t in range(len(row) - 1)] for row in values])


@seeds
def test_td_telescopes_is_sparse_and_balances_at_each_node(seed):
    lists = random_lists(seed, binary=False)
    lists["responses"] = [[*response[:-1], 10 + row] for row, response in enumerate(lists["responses"])]
    rollouts = batch(**lists)
    td = estimate(rollouts, "tempo").details["td"]
    close(td.sum(-1), estimate(rollouts, "dr_grpo").advantages[:, 0])
    at_node = defaultdict(float)
    for response, group, row in zip(lists["responses"], lists["groups"], rollouts.unpad(td), strict=True):
        assert sum(step != 0 for step in row) <= lists["groups"].count(group) - 1
        for t, step in enumerate(row):
            at_node[group, *response[:t]] += step
    assert max(map(abs, at_node.values())) < 1e-5


@seeds
def test_renaming_ids_and_shifting_rewards_change_nothing(seed):
    lists = random_lists(seed, binary=False)
    other = lists | {
        "responses": [[150_000 - 257 * token for token in response] for response in lists["responses"]],
        "rewards": [reward + 1e5 for reward in lists["rewards"]],
    }
    close(estimate(batch(**other), "tempo").advantages, estimate(batch(**lists), "tempo").advantages)


def test_a_fork_at_the_first_token_doubles_it_and_leaves_grpo():
    rollouts = batch([[1, 5, 5], [2, 5], [3, 5, 5]], [1.0, 0.0, 0.2], [0] * 3)
    expected = estimate(rollouts, "grpo").advantages
    expected[:, 0] *= 2
    close(estimate(rollouts, "tempo").advantages, expected)


def test_a_response_that_was_cut_off_is_not_in_the_branch_that_stops_there():
    credit = estimate(batch([[5], [5, 0], [5, 7]], [0.0, 1.0, 0.5], [0] * 3), "tempo")  # 0 is also the pad id
    close(credit.details["td"], [[0], [0, 0.5], [0, 0]])


def test_forks_after_an_observation_are_credited_and_forks_inside_it_are_not():
    responses = [[1, 8, 2], [1, 8, 3], [1, 9, 2], [1, 9, 2]]
    credit = estimate(batch(responses, [1, 0, 0, 0], [0] * 4, action_mask=[[1, 0, 1]] * 4), "tempo")
    close(credit.details["td"], [[0, 0, 0.5], [0, 0, -0.5], [0, 0, 0], [0, 0, 0]])


@reference_cases("tempo")
def test_matches_the_reference(case):
    check_baseline_case(case)


@seeds
def test_t_spmo_sums_to_the_centred_reward(seed):
    lists = random_lists(seed)
    rollouts = batch([[*ids, 9 + row] for row, ids in enumerate(lists["responses"])], lists["rewards"], lists["groups"])
    close(estimate(rollouts, "t_spmo").advantages.sum(-1), estimate(rollouts, "dr_grpo").advantages[:, 0])
