from itertools import groupby, pairwise

import pytest
import torch

import credit
from credit import Chain, CreditError, Policy, Rollouts, estimate
from credit.estimators import MacroGAE, SegmentReward, SPOChain, SPOTree, TreePO
from credit.rewards.reward import Reward
from credit.tasks import Task
from tests.helpers import PROMPTS, batch, close, padded, random_lists, reference_cases, seeds, share_of_even_ids
from tests.scorers import FAMILIES, tiny_scorer, trained_tokenizer


def segments_of(rollouts, settings):
    held = rollouts.with_signals(value_before=torch.zeros(rollouts.action_mask.shape))
    return estimate(held, f"vineppo({settings})").details["segment"][0].int().tolist()


@pytest.mark.parametrize("family", FAMILIES[:2])
def test_segments_of_text(family):
    rollouts = Rollouts.from_texts(trained_tokenizer(family), ["Say:"], ["So so. I am well!\n\nThe end; great"], [1])
    for settings, wanted in {
        "segments=sentences": ["So so.", "I am well!", "The end; great"],
        "segments=sentences, every=2": ["So so. I am well!", "The end; great"],
        "delimiter=';'": ["So so. I am well!\n\nThe end;", "great"],
        r"delimiter='\n\n'": ["So so. I am well!", "The end; great"],
    }.items():
        runs = groupby(zip(segments_of(rollouts, settings), rollouts.tokens()[0], strict=True), lambda pair: pair[0])
        assert ["".join(token for _, token in run).strip() for _, run in runs] == wanted


def test_segments_of_tokens_step_over_gaps():
    signals = {"entropy": [[0, 2, 9, 0, 3, 1]], "logprobs": [[-1, 0, -9, -1, 0, -1]]}
    rollouts = batch([[1] * 6], [1], [0], action_mask=[[1, 1, 0, 1, 1, 1]], **signals)
    for settings, wanted in {
        "segments=tokens, every=3": [0, 0, 0, 0, 1, 1],
        "segments=entropy": [0, 1, 0, 1, 2, 2],
        "segments=entropy, threshold=2": [0, 0, 0, 0, 1, 1],
        "segments=probability": [0, 0, 0, 1, 1, 2],
        "segments=turns": [0, 0, 0, 1, 1, 1],
    }.items():
        assert segments_of(rollouts, settings) == wanted
    with pytest.raises(CreditError, match="segments=tokens has no threshold"):
        Chain("macro_gae(threshold=1)")


@reference_cases("ma_rlhf")
def test_ma_rlhf(case):
    inputs, params, expected = case["inputs"], case["params"], case["expected"]
    stage = MacroGAE(every=params["ngram"], weights=params["value_weights"], gamma=params["gamma"], lam=params["lam"])
    result = estimate(
        batch(**inputs, groups=[0] * len(inputs["rewards"])), "clip_outcome(limit=2.5) | kl_penalty" | stage
    )
    close(result.token_rewards, expected["token_rewards"])
    if case["name"].startswith("quirk"):
        assert all(result.details["segment"].amax(-1) + 1 == padded(expected["macro_lengths"]).count_nonzero(-1))
    else:
        close(result.advantages, expected["advantages"])


@seeds
def test_macro_actions_of_one_token_are_gae(seed):
    rollouts = batch(**random_lists(seed, gaps=True, binary=False))
    own, plain = (
        estimate(rollouts, f"{stage}, gamma=0.9, lam=0.8)") for stage in ("macro_gae(every=1", "gae(whiten=False")
    )
    close(own.advantages, plain.advantages)
    close(own.value_targets, plain.value_targets)


@reference_cases("segment_rm")
def test_segment_rewards(case):
    inputs, params, count = case["inputs"], case["params"], len(case["inputs"]["responses"])
    signals = {
        "ref_entropy": [[0, *row[:-1]] for row in inputs["next_entropy"]],
        "prefix_score": inputs["prefix_scores"],
    }
    stage = SegmentReward(threshold=params["entropy_threshold"], **params["normalizer"] or {})
    result = estimate(batch(inputs["responses"], [7] * count, [0] * count, **signals), stage)
    close(result.token_rewards, case["expected"]["token_rewards"])


def test_one_pass_of_a_causal_reward_model_scores_prefixes_as_calling_it_does():
    tokenizer = trained_tokenizer("bytes")
    scorer, texts = tiny_scorer("llama", tokenizer), [" movie was great. I am un happy!", " movie was un well"]
    rollouts = Rollouts.from_texts(tokenizer, ["The"] * 2, texts, scorer(["The"] * 2, texts))
    fast, plain = (
        estimate(rollouts, "segment_reward(segments=tokens, every=2)", reward=reward).token_rewards
        for reward in (scorer, lambda prompts, completions: scorer(prompts, completions))
    )
    assert Reward(scorer).causal_model()
    close(fast, plain, atol=1e-4)


@reference_cases("vineppo")
def test_vineppo(case):
    lengths, values, rewards = (case["inputs"][key] for key in ("segment_lengths", "segment_values", "rewards"))
    turns = [[k for k, size in enumerate(row) for _ in range(size)] for row in lengths]
    before = [[own[k] or 0 for k in row] for own, row in zip(values, turns, strict=True)]
    rollouts = batch(turns, rewards, [0] * len(turns), turn=turns, value_before=before)
    most = min((row.index(None) for row in values if None in row), default=None)
    result = estimate(rollouts, f"vineppo(segments=turns, whiten=False, max_values={most})")
    close(result.advantages, case["expected"]["advantages"])


@reference_cases("spo_chain")
def test_spo_chain(case):
    inputs, params = case["inputs"], case["params"]
    signals = {"logprobs": inputs["old_logprobs"], "value_before": inputs["prefix_values"]}
    rollouts = batch(
        [[1] * len(row) for row in signals["logprobs"]], inputs["rewards"], [0] * len(inputs["rewards"]), **signals
    )
    result = estimate(rollouts, SPOChain(every=params["interval"], threshold=params["threshold"], whiten=False))
    close(result.advantages, case["expected"]["advantages"])
    assert torch.equal(result.loss_mask, rollouts.action_mask & (rollouts.signals["logprobs"].exp() < 0.9))


def test_vineppo_approaches_the_exact_credit_on_chain():
    task = Task.build("chain")
    rollouts = Policy.load(task.model()).sample(
        task.data()[1][:8], 4, task.reward("chain_answer"), max_new_tokens=13, seed=0
    )
    exact = estimate(rollouts, "oracle(method=exact)").advantages
    errors = [
        (estimate(rollouts, f"vineppo(segments=tokens, samples={samples}, whiten=False)").advantages - exact).norm()
        for samples in (4, 64, 1024)
    ]
    assert all(later < earlier / 2 for earlier, later in pairwise(errors))  # in theory a quarter
    assert errors[-1] < 0.08 * exact.norm()


def test_continuations_are_counted(settings, tmp_path):
    run = credit.train(
        **settings | {"steps": 1}, estimator="vineppo(segments=tokens, every=4, samples=5)", out=tmp_path
    )
    rollouts = run.rollouts(1)
    rows = zip(rollouts.groups.tolist(), rollouts.unpad(rollouts.response_ids), strict=True)
    prefixes = {(group, *ids[:cut]) for group, ids in rows for cut in range(0, len(ids), 4)}
    assert run.metrics[0]["extra_samples"] == 5 * len(prefixes) < run.metrics[0]["extra_tokens"]


@reference_cases("spo_tree")
def test_spo_tree_trains_each_node_once(case):
    parents, rewards = case["inputs"]["parents"], case["inputs"]["leaf_rewards"]

    def path(node):
        return [*path(parents[node]), node] if node else []

    paths = [path(node) for node, reward in enumerate(rewards) if reward is not None]
    rollouts = batch(paths, [rewards[each[-1]] for each in paths], [0] * len(paths), node=paths)
    result = estimate(rollouts, SPOTree(normalize_std=case["params"]["normalize"], threshold=None))
    close(result.details["node_value"], [[case["expected"]["values"][node] for node in each] for each in paths])
    wanted = {node: value for node, value in enumerate(case["expected"]["advantages"]) if value}
    nodes, advantages = (each[result.loss_mask].tolist() for each in (rollouts.response_ids, result.advantages))
    assert sorted(nodes) == list(wanted)
    assert dict(zip(nodes, advantages, strict=True)) == pytest.approx(wanted, abs=1e-5)


@reference_cases("treepo")
def test_treepo(case):
    inputs = case["inputs"]
    nodes = [
        path + path[-1:] * (size - len(path)) for path, size in zip(inputs["paths"], inputs["lengths"], strict=True)
    ]
    result = estimate(batch(nodes, inputs["rewards"], inputs["groups"], node=nodes), TreePO(**case["params"]))
    close(result.advantages, case["expected"]["advantages"])


def test_a_tree_of_one_level_is_plain_sampling_and_a_group_baseline(model_folder):
    policy, options = Policy.load(model_folder), {"reward": share_of_even_ids, "max_new_tokens": 8, "seed": 0}
    tree, plain = policy.sample(PROMPTS, 4, branching=[4], **options), policy.sample(PROMPTS, 4, **options)
    assert torch.equal(tree.response_ids, plain.response_ids)
    for own, simpler in {"spo_tree(threshold=none)": "dr_grpo", "treepo": "reinforce_pp(group_baseline=True)"}.items():
        close(estimate(tree, own).advantages, estimate(plain, simpler).advantages)


@pytest.mark.parametrize("disabled", [(), ("drop_finished",)])
def test_the_tree_sampler_decodes_a_shared_prefix_once(model_folder, disabled):
    policy, rows = Policy.load(model_folder), []
    policy.network.disabled, choose = disabled, policy.choose
    policy.choose = lambda logits, *rest: (rows.append(len(logits)), choose(logits, *rest))[1]
    options = {"max_new_tokens": 14, "seed": 1, "branching": (2, 3, 2), "branch_tokens": 4}
    tree = policy.sample(PROMPTS, 12, **options)
    close(tree.signals["logprobs"], policy.read(tree)["logprobs"], atol=1e-4)
    texts, children = {}, {}
    for group, ids, nodes in zip(
        tree.groups.tolist(), *map(tree.unpad, (tree.response_ids, tree.signals["node"])), strict=True
    ):
        for place, node in enumerate(nodes):
            assert texts.setdefault((group, node, place), ids[: place + 1]) == ids[: place + 1]
            if place in (0, 4, 8):
                children.setdefault((group, nodes[place - 1] if place else 0, place), set()).add(node)
    assert {(place, len(each)) for (*_, place), each in children.items()} == {(0, 2), (4, 3), (8, 2)}
    assert len(PROMPTS) * 2 < len(tree) < len(PROMPTS) * 12, "some nodes end early, and stay single leaves"
    assert policy.sampled["tokens"] == len(texts) < tree.response_lengths.sum()
    assert disabled or sum(rows) == len(texts) or tree.device.type == "cuda"
    policy.sample_batch = 7
    assert torch.equal(policy.sample(PROMPTS, 12, **options).response_ids, tree.response_ids)


def test_a_tree_feeds_the_packed_update(model_folder):
    policy = Policy.load(model_folder)
    tree = policy.sample(PROMPTS[:1], 8, max_new_tokens=12, seed=0, branching=(2, 2, 2))
    slots = sum(part.input_ids.numel() for part in policy.network.micro_batches(tree, tree.action_mask))
    assert slots <= 3 + policy.sampled["tokens"] < tree.response_lengths.sum()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"estimator": "spo_tree"}, "Give its shape"),
        ({"branching": "2,3"}, "6 leaves, and group_size is 4"),
        ({"branching": "2,2", "branch_tokens": 8}, "Lower branch_tokens"),
        ({"branch_tokens": 2}, "nothing without branching"),
    ],
)
def test_refusals(settings, tmp_path, changes, message):
    with pytest.raises(CreditError, match=message):
        credit.train(**settings | changes, out=tmp_path)


def test_the_audit_gives_trees_and_annotators_their_own_batches():
    own = {
        "tree": {"estimator": "spo_tree", "branching": (2, 2, 2)},
        "marks": {"estimator": "rlmec", "reward": "marked"},
    }
    own["vine"] = "vineppo(segments=tokens, every=3)"
    table = credit.audit(own, "chain", batches=4, progress=False).table.set_index("estimator")
    assert (table.loc[list(own), "correlation"] > 0.1).all()
    assert table.loc["vine", "extra_samples"] > 9 > table.loc["tree", "extra_samples"]
    other = {"other": {"estimator": "grpo", "reward": share_of_even_ids}}
    with pytest.raises(CreditError, match="other outcomes than the audit's"):
        credit.audit(other, "chain", batches=3, progress=False)


def test_a_delimiter_that_never_occurs_gets_a_warning():
    with pytest.warns(UserWarning, match="each is one segment"):
        segments_of(Rollouts.from_texts(trained_tokenizer("bytes"), ["Say:"], ["So so. I am well!"], [1]), "")
