"""LATR's and TreePO's samplers, and the built-in sampler's `complete`, which they use."""

import pytest
import torch

from credit import Policy
from credit.sampling.lookahead import LookaheadSampler, LookaheadSettings, rouge_l, suffix_match
from credit.sampling.refill import RefillingSampler
from credit.sampling.sampler import Request, SamplingParams
from tests.helpers import EOS, PROMPTS, close, reference_cases, tiny_model, tiny_tokenizer

EXAMPLES = [{"prompt": prompt} for prompt in PROMPTS]


@pytest.fixture
def policy():
    return Policy(tiny_model("llama"), tiny_tokenizer())


def generate(policy, sampler, shard=range(5), **params):
    params = SamplingParams(**{"group_size": 4, "max_new_tokens": 10, "seed": 0, "temperature": 0.8} | params)
    rollouts = policy.generate_responses(sampler, EXAMPLES, params, shard, chat=False).rollouts
    close(rollouts.signals["sampler_logprobs"], policy.read(rollouts)["logprobs"], atol=1e-4)
    assert rollouts.groups.tolist() == [index for index in shard for _ in range(params.group_size)]
    assert not any(EOS in ids[:-1] for ids in rollouts.unpad(rollouts.response_ids))
    return rollouts


def lookahead(policy, tree_size=4, **settings):
    builtin = policy.builtin_sampler()
    return LookaheadSampler(builtin, builtin, LookaheadSettings(**settings), tree_size)


@reference_cases("latr")
def test_latrs_tests_match_the_reference(case):
    inputs, expected = case["inputs"], case["expected"]
    rule = LookaheadSettings(min_prob=case["params"]["abs_threshold"], max_gap=case["params"]["rel_threshold"])
    assert [[rule.forks(first, other) for other in others] for first, *others in inputs["top_probs"]] == expected[
        "branch"
    ]
    assert list(map(suffix_match, inputs["child_windows"], inputs["parent_windows"])) == expected["suffix_match"]
    assert list(map(rouge_l, inputs["child_windows"], inputs["parent_windows"])) == expected["rouge_l"]


def test_a_tree_that_never_forks_is_greedy_decoding(policy):
    rollouts = generate(policy, lookahead(policy, min_prob=1))
    greedy = policy.sample(PROMPTS, 1, greedy=True, max_new_tokens=10)
    assert rollouts.unpad(rollouts.response_ids)[::4] == greedy.unpad(greedy.response_ids)


def test_it_forks_to_the_runner_up_and_then_samples(policy):
    rollouts = generate(policy, lookahead(policy, tree_size=2, min_prob=0, max_gap=1, tree_tokens=4), group_size=2)
    hidden, head = policy.read_head(rollouts)
    best = head(hidden).topk(2).indices[rollouts.action_mask.cumsum(-1)[rollouts.action_mask] == 1]
    assert torch.equal(rollouts.response_ids[:, 0].view(5, 2), best[::2])
    assert (head(hidden).argmax(-1) != rollouts.response_ids[rollouts.action_mask]).float().mean() > 0.5


def test_a_branch_that_is_like_its_parent_is_dropped(policy):
    class AllAlike(LookaheadSettings):
        def are_alike(self, child, parent):
            return True

    builtin = policy.builtin_sampler()
    sampler = LookaheadSampler(builtin, builtin, AllAlike(min_prob=0, max_gap=1, ages=(1,)), 4)
    pruned, forking = generate(policy, sampler), generate(policy, lookahead(policy, min_prob=0, max_gap=1))
    greedy = policy.sample(PROMPTS, 1, greedy=True, max_new_tokens=10)
    assert torch.equal(pruned.response_ids[::4, :3], greedy.response_ids[:, :3])
    assert not torch.equal(forking.response_ids[::4, :5], greedy.response_ids[:, :5])
    assert LookaheadSettings().are_alike([1, 2, 3, 4, 5], [1, 2, 9, 4, 5])
    assert not LookaheadSettings().are_alike([1, 2, 3, 4, 5], [1, 9, 9, 4, 5])


def test_refilling_makes_whole_groups_whose_nodes_are_shared_prefixes(policy):
    tree = {"branching": (2, 2, 2), "group_size": 8, "stop": ["a", "b"]}
    assert len(policy.sample(PROMPTS, max_new_tokens=10, seed=0, **tree)) < 40
    rollouts = generate(policy, RefillingSampler(policy.builtin_sampler()), **tree)
    texts_of_node = {}
    rows = zip(rollouts.unpad(rollouts.response_ids), rollouts.unpad(rollouts.signals["node"]), strict=True)
    for group, (ids, nodes) in zip(rollouts.groups.tolist(), rows, strict=True):
        for node in set(nodes):
            end = len(nodes) - nodes[::-1].index(node)
            assert texts_of_node.setdefault((group, node), ids[:end]) == ids[:end]


@pytest.mark.parametrize("name", ["lookahead", "refilled"])
def test_a_response_does_not_depend_on_the_shard(policy, name):
    sampler = lookahead(policy, min_prob=0.1, ages=(2,), tree_tokens=6)
    params = {"stop": ["a"]}
    if name == "refilled":
        sampler, params = RefillingSampler(policy.builtin_sampler()), params | {"branching": (2, 2)}
    whole, part = generate(policy, sampler, **params), generate(policy, sampler, range(3, 5), **params)
    assert whole.unpad(whole.response_ids)[12:] == part.unpad(part.response_ids)


def test_complete_goes_on_as_greedy_decoding_does_and_sees_a_stop_string_that_has_begun(policy):
    greedy = policy.sample(PROMPTS, 1, greedy=True, max_new_tokens=6)
    greedy = greedy[greedy.truncated][0]
    (ids,) = greedy.unpad(greedy.response_ids)
    request = Request(prompt_ids=greedy.prompt_of(0), written=ids[:2], max_new_tokens=4, seed=None)
    (completion,) = policy.builtin_sampler().complete([request], temperature=1)
    assert completion.tokens == ids[2:]
    (completion,) = policy.builtin_sampler().complete([request], temperature=1, stop=[policy.tokenizer.decode(ids[:3])])
    assert (completion.tokens, completion.stopped) == (ids[2:3], True)
