"""Token weights, masks and outcome shaping: against outside code, by hand, and by reduction to simpler methods."""

import dataclasses
import itertools
import math

import pytest
import torch

import credit
from credit import Clip, CreditError, Policy, Rollouts, Tokens, estimate
from credit.cli import main
from credit.cli.methods import methods
from credit.core.recipes import recipes
from credit.core.stages import Stage
from credit.estimators import COPO, D3S, PAR, TTRL, VPPO, EffectiveRank, Endogenous, PolicyFilter
from credit.estimators.objectives.paired import HAPO, EntropyBand, Lopti, SplitClip
from credit.estimators.token_weights import RANKS, RankGrowth
from tests.helpers import (
    DEVICE,
    PROMPTS,
    ROOT,
    Counting,
    batch,
    close,
    own_forward,
    padded,
    random_lists,
    reference_cases,
    seeds,
    share_of_even_ids,
    tiny_model,
    tiny_tokenizer,
)


def vector(values):
    return torch.tensor(values, dtype=torch.float64, device=DEVICE)


def tokens_of(objective, result, ratio):
    mask = result.rollouts.action_mask
    constants = {name: each[mask] for name, each in objective.constants(result).items()}
    entropy = result.rollouts.signals.get("entropy", ratio)[mask].clone().requires_grad_()
    logprobs = ratio[mask].log()
    return Tokens(
        logprobs, entropy, torch.zeros_like(logprobs), result.advantages[mask], mask.nonzero()[:, 0], constants
    )


@reference_cases("gtpo_conflict", "decs", "vppo", "bnpo")
def test_stages_that_take_their_reference_as_it_is(case):
    result, expected = (
        estimate(batch(**case["inputs"]), Stage.build(case["method"], **case["params"])),
        case["expected"],
    )
    close(result.advantages, expected["advantages"], atol=case["atol"])
    assert torch.equal(result.loss_mask, result.rollouts.action_mask)
    for name in expected.keys() & result.details.keys():
        wanted, own = expected[name], result.details[name]
        if isinstance(wanted, list) and isinstance(wanted[0], list):
            close(own, wanted, atol=case["atol"])
        else:
            own = own.clamp(min=1) if name == "n_conflict" else own
            close(own[:, 0], vector(wanted).clamp(min=name == "n_conflict").expand(len(own)), atol=case["atol"])


@reference_cases("copo")
def test_copo(case):
    result = estimate(batch(**case["inputs"]), COPO(**case["params"], column="answers"))
    close(result.advantages, case["expected"]["advantages"], atol=case["atol"])
    close(result.details["local_weight"][:, 0], vector(case["expected"]["local_weight"]), atol=case["atol"])


@reference_cases("dler")
def test_dler_but_for_tied_groups(case):
    rollouts, wanted = batch(**case["inputs"]), padded(case["expected"]["advantages"])
    tied = ~estimate(rollouts, "grpo").advantages.any(-1)
    mixed = torch.isin(rollouts.groups, rollouts.groups[~tied])
    close(estimate(rollouts, "dler").advantages, wanted * mixed[:, None], atol=case["atol"])


@reference_cases("hapo")
def test_hapo_with_the_sign_restored(case):
    params, expected, rollouts = case["params"], case["expected"], batch(**case["inputs"])
    result = estimate(rollouts, "token_grpo")
    close(result.advantages, expected["base_advantages"], atol=case["atol"])
    names = {"clip_low": "eps_low", "clip_high": "eps_high", "beta": "hapo_beta"}
    objective = HAPO(**{names.get(key, key): value for key, value in params.items()})
    tokens = tokens_of(objective, result, rollouts.signals["ratio"])
    own = (tokens.constants["h"], *objective.bounds(tokens), objective.advantages(tokens))
    for values, name in zip(own, ("h", "clip_low", "clip_high", "advantages"), strict=True):
        close(values, padded(expected[f"{name}_signed"])[rollouts.action_mask], atol=case["atol"])
    close(own[0].abs(), padded(expected["h"])[rollouts.action_mask], atol=case["atol"])
    clipped = tokens.ratio.clamp(1 - own[1], 1 + own[2])
    close(objective.token_loss(tokens), torch.maximum(-own[3] * tokens.ratio, -own[3] * clipped))


@reference_cases("advantage_reweighting")
def test_advantage_reweighting_and_loptis_two_passes(case):
    params, expected, rollouts = case["params"], case["expected"], batch(**case["inputs"])
    result, objective = estimate(rollouts, f"advantage_reweighting(alpha={params['alpha']})"), Lopti(eta=params["eta"])
    close(result.advantages, expected["advantages"], atol=case["atol"])
    for part, name in zip(objective.passes(result), ("first", "second"), strict=True):
        losses = objective.token_loss(tokens_of(objective, part, torch.ones_like(result.advantages)))
        close(-losses, padded(expected[f"lopti_{name}_pass"])[rollouts.action_mask], atol=case["atol"])
        assert torch.equal(part.loss_mask, rollouts.action_mask)


@reference_cases("effective_rank")
def test_effective_ranks(case):
    own = [RankGrowth(**case["params"]).statistics(torch.tensor(each)) for each in case["inputs"]["hidden_states"]]
    wanted = torch.tensor([case["expected"][name] for name in ("rank", "velocity", "acceleration")])
    close(torch.stack(own).T, wanted, atol=case["atol"])


@reference_cases("par")
def test_par(case):
    inputs = dict(case["inputs"])
    references = inputs.pop("reference_rewards")
    result = estimate(batch(**inputs).with_columns(reference_rewards=references), PAR(**case["params"]))
    close(result.outcomes, vector(case["expected"]["shaped_rewards"]), atol=case["atol"])


@reference_cases("ttrl")
def test_ttrl(case):
    rollouts = batch(**case["inputs"], rewards=[None] * len(case["inputs"]["groups"]))
    assert estimate(rollouts, TTRL(column="answers", ties="first")).outcomes.tolist() == case["expected"]["rewards"]


@reference_cases("pf_ppo")
def test_verls_policy_filter(case):
    result = estimate(batch(**case["inputs"]), PolicyFilter(**case["params"]))
    close(result.details["draw_weight"][:, 0], vector(case["expected"]["weights"]), atol=case["atol"])


@pytest.mark.parametrize(
    ("method", "shares"),
    [("best", [0, 1, 0, 0]), ("best_worst", [0, 0.5, 0.5, 0]), ("best_random", [1 / 6, 0.5, 1 / 6, 1 / 6])],
)
def test_the_policy_filter_draws_by_rank(method, shares):
    rollouts = batch([[1], [2], [3], [4]], [0.5, 2, -1, 1], [0] * 4)
    result = estimate(rollouts, f"dr_grpo | policy_filter(method={method}, draws=4000)")
    close(result.advantages[:, 0] / (rollouts.rewards - 0.625) / 4000, vector(shares), atol=0.03)
    assert result.loss_mask[:, 0].tolist() == [share > 0 for share in shares]


@pytest.mark.parametrize(
    ("estimator", "simpler"),
    [
        ("rl_zvp(alpha=0)", "grpo"),
        ("advantage_reweighting(alpha=0)", "grpo"),
        ("grpo_s(bonus=0) | grpo(eps=0)", "grpo(eps=0)"),
        ("entropy_gtpo(bonus=0)", "token_grpo"),
        ("d3s(responses=1, tokens=1)", "grpo"),
        ("entropy_forks(rule=per_response, top_ratio=1)", "grpo"),
        ("copo(b=-100)", "grpo"),
        ("vppo(top_fraction=1, scale_min=1)", "grpo"),
        ("decs(beta=0, max_length=12)", "grpo"),
    ],
)
@seeds
def test_reductions(estimator, simpler, seed):
    lists = random_lists(seed, gaps=True)
    rollouts = batch(**lists, ablated_logprobs=lists["ref_logprobs"])
    rollouts = rollouts.with_columns(completion=["1"] * 15, necessary_prefix_lengths=[1] * 15)
    close(estimate(rollouts, estimator).advantages, estimate(rollouts, simpler).advantages)


@seeds
def test_t_spmo_sums_to_the_centred_reward(seed):
    lists = random_lists(seed)
    rollouts = batch([[*ids, 9 + row] for row, ids in enumerate(lists["responses"])], lists["rewards"], lists["groups"])
    close(estimate(rollouts, "t_spmo").advantages.sum(-1), estimate(rollouts, "dr_grpo").advantages[:, 0])


def test_entropy_shaping_by_hand():
    responses, entropy = [[1, 2], [1], [3, 4], [3, 5]], [[1.0, 3.0], [3.0], [1.0, 2.0], [3.0, 2.0]]
    tied = batch(responses, [1, 1, 0, 0], [0, 0, 1, 1], entropy=entropy)
    close(estimate(tied, "rl_zvp").advantages, [[0.1, 0.3], [0.3], [-0.1, 0], [0, -0.1]])
    mixed = batch(responses, [1, 1, 0, 0], [0] * 4, entropy=entropy)
    close(estimate(mixed, "entropy_gtpo").details["shaped_reward"], [[1.05, 1.1], [1.15], [-1.15, -1.1], [-1.05, -1.1]])
    assert (
        estimate(mixed, "entropy_gtpo").advantages[0].min()
        > 0
        > estimate(mixed, "entropy_gtpo(apart=True)").advantages[0, 0]
    )
    close(estimate(mixed, "grpo_s").outcomes, vector([1.08, 1.12, -1.125, -1.075]))


def test_noise_corrections_have_the_stated_expectations():
    fp, fn, verdicts = 0.2, 0.3, batch([[1], [2]], [0, 1], [0, 0])
    chances = vector([[1 - fp, fp], [fn, 1 - fn]])  # of each verdict, for a wrong answer and a right one
    close(chances @ estimate(verdicts, f"noisy_backward(fp={fp}, fn={fn})").advantages[:, 0].double(), vector([0, 1]))
    close(chances @ estimate(verdicts, f"noisy_forward(fn={fn})").advantages[:, 0].double(), vector([fp + fn - 1, 0]))


def test_bnpo_where_every_group_does_equally_well_is_plain_centring():
    rollouts = batch([[1]] * 4, [0, 1, 1, 0], [0, 0, 1, 1])
    close(estimate(rollouts, "bnpo").advantages, estimate(rollouts, "dr_grpo").advantages)


@seeds
def test_d3s_keeps_the_subset_of_largest_variance_and_loosens_over_a_run(seed):
    rollouts, stage = batch(**random_lists(seed, binary=False)), D3S(responses=4 / 15, tokens=1, final_tokens=1)
    plain, kept = estimate(rollouts, "grpo").advantages[:, 0], estimate(rollouts, stage).loss_mask.any(-1)
    close(plain[kept].var(), plain[torch.tensor(list(itertools.combinations(range(15), 4)))].var(-1).max())
    stage.start({}, {"steps": 3})
    counts = []
    for _ in range(3):
        counts.append(int((result := estimate(rollouts, stage)).loss_mask.any(-1).sum()))
        stage.update(result)
    assert counts in ([4, 9, 15], [4, 10, 15])


def test_hicra_marks_whole_phrases_in_any_case():
    pieces = [["Let", "\u2019s", " butter", ".", " HOLD", "\n", "on", " a"], [" wa", "it", "ing", " wa", "it"]]
    rollouts = batch([[1] * len(each) for each in pieces], [1, 0], [0, 0])
    result = estimate(dataclasses.replace(rollouts, spelling=tuple(map(tuple, pieces))), "dr_grpo | hicra")
    close(result.advantages, [[0.6, 0.6, 0.5, 0.5, 0.6, 0.6, 0.6, 0.5], [-0.5, -0.5, -0.5, -0.4, -0.4]])


def test_the_rank_bonus_by_hand():
    measures = dict(zip(RANKS, ([[10.0] * 2, [30.0]], [[1.0] * 2, [1.0]], [[0.0] * 2, [0.0]]), strict=True))
    rollouts, stage = batch([[1, 2], [3]], [4, 0], [0, 0], **measures), EffectiveRank()
    first = estimate(rollouts, "dr_grpo" | stage)
    close(first.advantages, [[2, 2], [-2]])
    stage.update(first)  # the means are now 6, 0.3 and 0
    bonuses = [(math.tanh(rank / 6 - 1) + math.tanh(1 / 0.3 - 1)) / 2 for rank in (10, 30)]
    close(estimate(rollouts, "dr_grpo" | stage).advantages, [[2 + bonuses[0]] * 2, [-2 + bonuses[1]]])


def test_answers_are_read_from_the_text():
    texts = ["5 so 1,000.", r"\boxed{1000.0}", "it is 1000", r"3, or \boxed{\frac{1}{2}}", "none", "x2 is -0.50", "100"]
    assert TTRL().answers(batch([[1]] * 7, [0] * 7, [0] * 7, completion=texts)) == [
        *["1000"] * 3,
        r"\frac{1}{2}",
        None,
        "-0.5",
        "100",
    ]


def test_reading_after_another_prompt():
    policy = Policy(tiny_model("llama"), tiny_tokenizer())
    rollouts = policy.sample(PROMPTS[:3], 2, share_of_even_ids, max_new_tokens=5, seed=0)
    last = [
        [ids[length - 1]] for ids, length in zip(rollouts.prompt_ids.tolist(), rollouts.prompt_lengths, strict=True)
    ]
    with torch.no_grad():
        shorter = own_forward(policy.model, batch(rollouts.unpad(rollouts.response_ids), [0] * 6, [0] * 6, last))[0]
    change = shorter - rollouts.signals["logprobs"]
    for stage in (VPPO(drop=1), VPPO(context=lambda ids, tokenizer: ids[-1:])):
        close(estimate(rollouts, stage).details["dependency"], (change.exp() - change - 1).clamp(max=10), atol=1e-4)
    assert estimate(rollouts, VPPO(drop=0)).details["dependency"].max() < 1e-6

    for stage, logprobs in (
        (Endogenous(), rollouts.signals["logprobs"]),
        (Endogenous(context=lambda ids: ids[-1:]), shorter),
    ):
        result = estimate(rollouts, stage, reference=policy)
        first = result.rollouts.signals[stage.needs[1].name][:, 0]
        close(result.totals, logprobs.sum(-1) + first, atol=1e-4)


def test_par_and_decs_can_ask_the_models():
    policy = Policy(tiny_model("llama"), tiny_tokenizer())
    rollouts = policy.sample(PROMPTS[:2], 4, share_of_even_ids, max_new_tokens=5, seed=0)
    shaped = estimate(rollouts, "par(samples=3)", reference=policy).outcomes
    assert policy.sampled["responses"] == 8 + 2 * 3
    close(estimate(rollouts[4:], "par(samples=3)", reference=policy).outcomes, shaped[4:])
    assert torch.equal(shaped[:4].argsort(stable=True), rollouts.rewards[:4].argsort(stable=True))

    def has_seven(completion_ids):
        return [float(7 in ids) for ids in completion_ids]

    rambling = batch([[1, 2, 7, 3, 4, 5], [1, 2, 3, 4, 7], [1, 2]], [1, 1, 0], [0] * 3)
    searched = estimate(rambling, "decs(chunk=2, max_length=8)", reward=has_seven)
    given = estimate(rambling.with_columns(necessary_prefix_lengths=[4, None, None]), "decs(max_length=8)")
    close(searched.advantages, given.advantages)
    assert searched.advantages[0, 4] < searched.advantages[1, 4]


def test_the_entropy_band_and_the_split_clip_by_hand():
    result, band = estimate(batch([[1] * 5], [0], [0], entropy=[[1.0, 2, 3, 4, 5]])), EntropyBand(band_coef=1)
    tokens = tokens_of(band, result, torch.ones(1, 5, device=DEVICE))
    band.token_loss(tokens).sum().backward()
    assert tokens.entropy.grad.tolist() == [-1, 0, 0, 1, 1]

    parts = {"advantages": torch.ones_like(result.advantages), "details": {"clipped_apart": -result.loss_mask.float()}}
    tokens = tokens_of(SplitClip(), dataclasses.replace(result, **parts), padded([[0.5, 1, 1.1, 1.5, 2]]))
    close(SplitClip().token_loss(tokens), vector([-1 + 0.8, -1, -1.1, -2.4 + 1.5, -2.4 + 2]))
    close(Clip().token_loss(tokens)[1:3], SplitClip().token_loss(tokens)[1:3])


def first_is_even(completion_ids):
    return [float(ids[0] % 2 == 0) for ids in completion_ids]


WITHOUT_A_RECIPE = [
    "advantage_reweighting",
    "d3s",
    "effective_rank(stride=2)",
    "entropy_gtpo",
    "grpo_s",
    "t_spmo",
    "vppo",
]
ANSWERS = {
    "spine": "ttrl(pattern='^\\\\w') | entropy_forks(rule=per_response)",
    "gtpo_conflict": "gtpo_conflict(entropy_threshold=none)",
}


@pytest.mark.parametrize("name", [*recipes(), *WITHOUT_A_RECIPE, "noisy_forward(fn=0.1)", "noisy_backward(fp=0.1)"])
def test_every_recipe_trains(name, settings, tmp_path):
    settings |= {"reward": first_is_even, "recipe" if name in recipes() else "estimator": name}
    settings |= {"dpo": settings["model"]} if name == "rto" else {"estimator": ANSWERS[name]} if name in ANSWERS else {}
    if name in ("text2grad", "rank_grpo"):
        settings["reward"] = lambda completion_ids: [{"tokens": [each % 2 for each in ids]} for ids in completion_ids]
    if name in ("poad", "vl_dac"):
        settings |= {"environment": Counting, "max_turns": 3, "max_new_tokens": 2}
    if name in ("spo_tree", "treepo"):
        del settings["group_size"]
    run = credit.train(out=tmp_path, **settings)
    assert any(row["grad_norm"] for row in run.metrics)
    assert not any(row["skipped_updates"] for row in run.metrics)
    if name == "lopti":
        from safetensors.torch import load_file

        assert load_file(tmp_path / "checkpoint.safetensors")["step/policy/lm_head.weight"] == 2 * settings["steps"]


def test_a_label_free_estimator_trains_with_no_reward(settings, tmp_path):
    run = credit.train(out=tmp_path, **settings | {"reward": None, "recipe": "em_rl_token", "steps": 12, "lr": 1e-2})
    assert run.metrics[-1]["reward"] is None
    assert run.metrics[0]["tied_groups"] == 0
    first, last = (row["entropy"] * row["length"] for row in (run.metrics[0], run.metrics[-1]))
    assert last < first / 2


def test_refusals(settings, tmp_path):
    graded = Rollouts.from_lists([[1], [2], [3]], [0, 0.5, 2], [0] * 3, entropy=[[1.0]] * 3)
    for estimator, message in {
        "bnpo": "Set reward_min and reward_max",
        "noisy_forward": "neither 0 nor 1",
        "noisy_backward(fp=0.6, fn=0.4)": r"fp \+ fn < 1",
        "grpo_s": "threshold",
        "hicra": "Pass tokenizer=",
        "ttrl": "column 'completion'",
        "ttrl(pattern='[')": "not a regular expression",
        "par": "column 'reference_rewards'",
        "endogenous | grpo": "undoes endogenous",
        "vppo(context=3)": "must be a function",
    }.items():
        with pytest.raises(CreditError, match=message):
            estimate(graded, estimator)
    with pytest.raises(CreditError, match="Write recipe=lopti"):
        credit.train(out=tmp_path, estimator="lopti", **settings)
    with pytest.raises(CreditError, match="Use copo"):
        credit.train(out=tmp_path, objective="split_clip", **settings)


def test_credit_methods_filters_and_explains(capsys):
    def names(**filters):
        return {method.name for method in methods(**filters)}

    assert names(kind="outcome", needs="entropy") == {"grpo_s"}
    assert {"grpo", "tempo"} <= names(needs="nothing")
    assert {"gae", "rto"} <= names(needs="critic")
    levels = {name: methods(name)[0].level for name in ("tempo", "grpo", "rl_zvp", "thr", "probe")}
    assert list(levels.values()) == ["authors", "implementation", "follows", "summary", "ours"]
    assert main(["methods", "hapo"]) == 0
    assert "objective=hapo dual_clip=10" in (shown := capsys.readouterr().out)
    assert "loses the sign of h" in shown
    assert main(["methods", "--evidence", "author"]) == 1
    assert "Did you mean 'authors'" in capsys.readouterr().err


def test_the_docs_table_is_the_registry(capsys):
    assert main(["methods", "--markdown"]) == 0
    assert capsys.readouterr().out in (ROOT / "docs/methods.md").read_text(), "Paste in: credit methods --markdown"
