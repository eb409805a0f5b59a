import random
from dataclasses import dataclass

import pytest
import torch

import credit
from credit import Chain, CreditError, Output, estimate
from credit.estimators import GRPO, KTAE, EntropyForks, Tempo
from tests.helpers import batch, close, python, random_lists


@credit.stage("modifier", needs=["entropy"])
def entropy_weighted(rollouts, so_far, strength: float = 1.0):
    return so_far.advantages * (1 + strength * rollouts.signals["entropy"])


@credit.stage("reward", redistributes=True)
def evenly(rollouts, so_far):
    return (so_far.outcomes / rollouts.action_mask.sum(-1))[:, None].expand_as(so_far.advantages)


@credit.stage("outcome", rescales=True)
def doubled(rollouts, so_far):
    return 2 * so_far.outcomes


@pytest.fixture
def rollouts():
    return batch(**random_lists(0))


def test_objects_and_strings_are_the_same_chain():
    chain = Tempo() | EntropyForks(top_ratio=0.3, rule="quantile")
    assert chain == Chain("tempo | entropy_forks(top_ratio=0.3, rule='quantile')")
    assert chain == Chain(" tempo()|entropy_forks( rule=quantile, top_ratio=3e-1, ) ")
    assert (
        chain == "tempo" | EntropyForks(0.3, "quantile") == Chain(Tempo, EntropyForks()(top_ratio=0.3, rule="quantile"))
    )
    assert chain == Chain(str(chain)) != Chain("tempo | entropy_forks")
    assert Chain("grpo(normalize_std=false) | ktae(zero_token_ids=[2])") == GRPO(False) | KTAE(zero_token_ids=(2,))


def test_the_default_baseline_is_settled_last():
    assert str(Chain("ktae")) == "grpo | ktae"
    assert str(Chain("kl_penalty")) == "kl_penalty | group_returns"
    assert str(Chain("kl_penalty") | "gae") == "kl_penalty | gae"


def test_a_decorated_function_is_a_stage_by_object_and_by_name(rollouts):
    expected = estimate(rollouts, "tempo").advantages * (1 + 2 * rollouts.signals["entropy"])
    close(estimate(rollouts, Tempo() | entropy_weighted(strength=2)).advantages, expected)
    close(estimate(rollouts, "tempo | entropy_weighted(strength=2)").advantages, expected)


def test_a_class_has_the_powers_of_a_built_in_stage(rollouts):
    @dataclass(frozen=True)
    class FirstTokens(credit.Baseline, name="first_tokens"):
        count: int = 1
        needs_columns = ("weight",)

        def apply(self, rollouts, so_far):
            weight = so_far.totals.new_tensor(rollouts.columns["weight"])
            first = rollouts.action_mask.cumsum(-1) <= self.count
            return Output(so_far.totals * weight, loss_mask=first, details={"weight": weight})

    with pytest.raises(CreditError, match="first_tokens needs the column 'weight'"):
        estimate(rollouts, FirstTokens)
    result = estimate(rollouts.with_columns(weight=[3] * 15), "first_tokens")
    close(result.advantages.sum(-1), 3 * rollouts.rewards)
    assert result.loss_mask.sum() == 15
    close(result.details["weight"], 3 * rollouts.action_mask)


def test_a_stage_from_a_file_and_from_an_entry_point(tmp_path, monkeypatch, rollouts):
    source = "import credit\n@credit.stage('modifier')\n"
    source += "def {}(rollouts, so_far, by=1):\n    return -by * so_far.advantages\n"
    (tmp_path / "my stages.py").write_text(source.format("flipped") + "both = 'tempo' | flipped\n")
    (tmp_path / "their_plugin.py").write_text(source.format("inverted"))
    info = tmp_path / "their_plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: their-plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[credit.stages]\ntheirs = their_plugin:inverted\n")
    monkeypatch.syspath_prepend(tmp_path)
    expected = -estimate(rollouts, "tempo").advantages
    close(estimate(rollouts, f"tempo | {tmp_path}/my stages.py:flipped(by=2)").advantages, 2 * expected)
    close(estimate(rollouts, f"{tmp_path}/my stages.py:both").advantages, expected)
    close(estimate(rollouts, "tempo | theirs").advantages, expected)
    with pytest.raises(CreditError, match="Did you mean 'flipped'"):
        Chain(f"{tmp_path}/my stages.py:fliped")


def test_reward_stages_add_up_and_redistribution_keeps_the_total(rollouts):
    penalty = estimate(rollouts, "kl_penalty")
    for chain in (evenly | "kl_penalty", "kl_penalty" | evenly):
        both = estimate(rollouts, chain)
        close(both.token_rewards, estimate(rollouts, evenly).token_rewards - 0.05 * penalty.details["kl"])
        close(both.totals, penalty.totals)
        close(both.token_rewards.sum(-1), penalty.totals)


def test_an_outcome_stage_can_score_what_the_grader_did_not(rollouts):
    by_length = credit.stage("outcome", name="by_length")(lambda rollouts, so_far: rollouts.response_lengths)
    expected = estimate(rollouts.with_rewards(rollouts.response_lengths.tolist())).advantages
    close(estimate(rollouts.with_rewards([None] * 15), by_length).advantages, expected)
    close(estimate(rollouts, doubled | "dr_grpo").advantages, 2 * estimate(rollouts, "dr_grpo").advantages)


@pytest.mark.parametrize(
    ("chain", "message"),
    [
        ("evenly | grpo", "grpo sums.*undoes evenly"),
        ("evenly | tempo", "undoes evenly"),
        ("evenly | rloo", "undoes evenly"),
        ("evenly | reinforce_pp(group_baseline=True)", "undoes evenly"),
        ("evenly | evenly | gae", "each redistribute"),
        ("doubled", "cancels the rescaling by doubled"),
        ("grpo | tempo", "both baselines"),
        ("ktae | grpo", "grpo .* must come before ktae"),
        ("temp", "Did you mean 'tempo'"),
        ("entropy_forks(top_ration=1)", "Did you mean 'top_ratio'"),
        ("entropy_forks(top_ratio=20)", "between 0 and 1"),
        ("entropy_forks(rule=top)", "one of 'topk', 'quantile'"),
        ("grpo(normalize_std=flase)", "true or false"),
        ("grpo(eps=True)", "a number"),
        ("grpo(eps=__import__('os').getpid())", "Cannot read"),
        ("grpo(eps=1)(eps=2)", "Cannot read"),
        ("grpo(eps=1, eps=2)", "Cannot read"),
        ("grpo(0.1)", "Cannot read"),
        ("grpo |", "Cannot read"),
        ("", "Cannot read"),
        ("absent.py:mine", "does not exist"),
        (lambda rollouts: 0, "@credit.stage"),
    ],
)
def test_refusals(rollouts, chain, message):
    with pytest.raises(CreditError, match=message):
        estimate(rollouts, chain)


@pytest.mark.filterwarnings("ignore::SyntaxWarning", "ignore::DeprecationWarning")
def test_scrambled_strings_give_a_chain_or_a_clear_error():
    rng, refused = random.Random(0), 0
    pieces = [
        "grpo",
        "ktae",
        "(",
        ")",
        "|",
        "eps",
        "top",
        "=",
        "1",
        "1e999",
        "'",
        '"',
        ",",
        "[",
        "]",
        "-",
        " ",
        "\0",
        "*",
    ]
    for _ in range(500):
        try:
            Chain(rng.choice(["", "grpo(eps=", "ktae("]) + "".join(rng.choices(pieces, k=rng.randint(0, 5))) + ")")
        except CreditError:
            refused += 1
    assert 0 < refused < 500


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda rollouts, so_far: so_far.advantages[:, 0], r"has shape \[15\].*\[15, 12\]"),
        (lambda rollouts, so_far: None, "is a NoneType"),
        (lambda rollouts, so_far: so_far.advantages / 0, "not finite at token 0 of response 0"),
        (lambda rollouts, so_far: 1 / 0, "stage faulty failed: ZeroDivisionError"),
    ],
)
def test_a_faulty_stage_is_named(rollouts, function, message):
    with pytest.raises(CreditError, match=message):
        estimate(rollouts, credit.stage("modifier", name="faulty")(function))


def test_mistakes_in_declaring_a_stage():
    with pytest.raises(CreditError, match="built-in"):
        credit.stage("baseline", name="grpo")(lambda rollouts, so_far: 0)
    with pytest.raises(CreditError, match="Did you mean 'needs'"):
        credit.stage("modifier", need=["entropy"])
    with pytest.raises(CreditError, match="which kind"):
        credit.stage(lambda rollouts, so_far: 0)
    with pytest.raises(CreditError, match=r"\(rollouts, so_far\)"):
        credit.stage("modifier")(lambda rollouts: 0)


def test_no_gradient_flows_through_credit(rollouts):
    scale = torch.ones((), requires_grad=True)
    scaled = credit.stage("modifier", name="scaled")(lambda rollouts, so_far: so_far.advantages * scale)
    assert not estimate(rollouts, scaled).advantages.requires_grad


@pytest.mark.integration
def test_importing_and_estimating_load_no_heavy_library():
    code = """
import sys, credit, credit.cli
assert "torch" not in sys.modules
credit.estimate(credit.Rollouts.from_lists([[1], [2]], [1, 0], [0, 0]), "tempo")
assert not {"transformers", "datasets", "triton", "peft", "pyarrow"} & set(sys.modules)
assert all(getattr(credit, name) for name in credit.__all__)
"""
    result = python("-c", code)
    assert result.returncode == 0, result.stderr


def test_a_bare_word_may_be_one_that_python_reserves():
    from credit.core.parsing import parse

    assert parse("a(x=global, y='=in,', z = from , w=None)") == [
        ("a", {"x": "global", "y": "=in,", "z": "from", "w": None})
    ]
