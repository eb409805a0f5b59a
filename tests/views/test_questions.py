"""Tables about many responses, against sums by hand and against SciPy."""

import numpy as np
import pytest
import torch
from scipy import stats

import credit
from credit import CreditError, Rollouts
from tests.helpers import random_lists, seeds
from tests.scorers import trained_tokenizer


def test_phrases_stay_within_one_responses_actions():
    rollouts = Rollouts.from_lists(
        [[1, 2, 1, 2], [1, 2, 9, 3, 1], [1, 2]],
        [1, 0, None],
        [0, 0, 0],
        action_mask=[[1, 1, 1, 1], [1, 1, 0, 1, 1], [1, 1]],
    )
    result = credit.estimate(rollouts, "dr_grpo")
    phrases = result.top_tokens(length=2, min_count=1).to_frame().set_index("text")
    assert phrases.to_dict("index") == {
        " 1 2": {"total": 1, "count": 3, "responses": 2, "mean": pytest.approx(1 / 3)},
        " 2 1": {"total": 1, "count": 1, "responses": 1, "mean": 1},
        " 3 1": {"total": -1, "count": 1, "responses": 1, "mean": -1},
    }
    assert result.top_tokens(length=2, min_count=1, top=1, by="mean").table["text"].tolist() == [" 2 1", " 3 1"]
    assert result.top_tokens().table["text"].tolist() == [" 2"]
    assert result.top_tokens(centred=True).table.empty
    assert result.top_tokens(length=9).table.empty
    with pytest.raises(CreditError, match="length must be"):
        result.top_tokens(length=0)


def test_a_character_of_several_tokens_is_counted_once():
    rollouts = Rollouts.from_texts(trained_tokenizer("bytes"), ["Q"] * 2, ["😀😀", "x"], [1, 0])
    result = credit.estimate(rollouts, "dr_grpo")
    best = result.top_tokens(min_count=1).table.iloc[0]
    assert (best["text"], best["count"], best["total"]) == ("😀", 2, result.advantages[0].sum())


@seeds
def test_bins_hold_every_action_once(seed):
    result = credit.estimate(Rollouts.from_lists(**random_lists(seed, gaps=True)), "tempo")
    tokens = result.to_frame().query("action")
    table = result.against("entropy", "position", bins=4).to_frame()
    assert table.groupby("name")["tokens"].sum().tolist() == [len(tokens)] * 2
    for row in table.to_dict("records"):
        inside = tokens[tokens[row["name"]].between(row["from"], row["to"])]["advantages"]
        assert [row["tokens"], row["mean"], row["size"]] == pytest.approx(
            [len(inside), inside.mean(), inside.abs().mean()], abs=1e-6
        )


def test_repeating_a_token_does_not_narrow_an_interval():
    scores = np.random.default_rng(0).normal(size=12)
    signals = {"score": np.repeat(scores[:, None], 50, axis=1).tolist(), "logprobs": [[np.log(0.25)] * 50] * 12}
    result = credit.estimate(Rollouts.from_lists([[1] * 50] * 12, [0] * 12, range(12), **signals))
    (row,) = result.against("probability", value="score").table.itertuples()
    assert row.x == pytest.approx(0.25)
    assert (row.mean_low, row.mean_high) == pytest.approx(stats.ttest_1samp(scores, 0).confidence_interval(), abs=1e-6)


def test_a_planted_disagreement_is_found_and_a_rescaling_is_none():
    @credit.stage("modifier")
    def planted(rollouts, so_far):
        return 100 * so_far.advantages + 500 * (rollouts.response_ids == 7) + 300 * (rollouts.response_ids == 8)

    rollouts = Rollouts.from_lists([[1] * 50, [2] * 47 + [8, 7, 3]], [1, 0], [0, 0])
    compared = credit.compare(rollouts, {"grpo": "grpo", "half": "dr_grpo", "planted": planted})
    assert compared.disagreements().table.empty
    table = compared.disagreements("planted", top=2, per_response=2).table
    assert table[["response", "position", "token", "after"]].values.tolist() == [
        [1, 48, " 7", " 3"],
        [1, 47, " 8", " 7 3"],
    ]
    values = compared.credits["planted"].advantages
    assert table["gap"][0] == pytest.approx(float(values[1, 48] / torch.sqrt(values.square().mean())) + 1)
    assert compared.only([0]).disagreements("planted").table["response"].tolist() == [0]
    with pytest.raises(CreditError, match="two different"):
        compared.disagreements("grpo", "grpo")
