import random

import pytest
import torch
from sklearn.metrics import roc_auc_score

import credit
from credit import CreditError
from tests.helpers import tiny_tokenizer


def labelled(error_position):
    """Responses of one-letter words, each with one marked word, `u`."""
    rng = random.Random(0)
    texts = []
    errors = []
    for _ in range(60):
        words = rng.choices("abcdef", k=rng.randint(5, 9))
        wrong = error_position(rng, len(words))
        words[wrong] = "u"
        texts.append(" ".join(words))
        errors.append([(2 * wrong, 2 * wrong + 1)])
    rewards = [rng.random() for _ in texts]
    return credit.Rollouts.from_texts(tiny_tokenizer(), ["a"] * 60, texts, rewards, list(range(30)) * 2), errors


def test_scores_against_sklearn_and_baselines_at_chance():
    rollouts, errors = labelled(lambda rng, count: rng.randrange(count))
    marked = rollouts.response_ids == 22
    noisy = torch.randn(marked.shape, generator=torch.Generator().manual_seed(0)) - marked.float()
    estimators = {"grpo": "grpo", "right": -marked.float(), "wrong": marked.float(), "noisy": noisy}
    audit = credit.audit_labels(rollouts, estimators, errors)
    table = audit.table.set_index("estimator")
    assert table.loc[["grpo", "right", "wrong", "longer"], "auroc"].tolist() == [0.5, 1, 0, 0.5]
    assert table.loc[["right", "wrong"], "top_hit"].tolist() == [1, 0]
    pairs = zip(rollouts.unpad(marked), rollouts.unpad(-noisy), strict=True)
    assert table.loc["noisy", "auroc"] == pytest.approx(sum(roc_auc_score(*pair) for pair in pairs) / 60)
    assert table.loc["position and length, fitted", "auroc_low"] < 0.5
    assert "over the fitted baseline" in audit.markdown()
    assert audit.figure().axes[0].get_xlabel() == "AUROC"


def test_the_fitted_baseline_finds_errors_that_gather_in_the_middle():
    rollouts, errors = labelled(lambda rng, count: count // 2)
    table = credit.audit_labels(rollouts, ["grpo"], errors).table.set_index("estimator")
    assert table.loc["position and length, fitted", "auroc"] > 0.9 > 0.65 > table.loc["later", "auroc"]


def test_steps_and_unlabelled_responses():
    rollouts, errors = labelled(lambda rng, count: 3)
    steps = [[(0, 4), (4, 8), (8, len(text))] for text in rollouts.columns["completion"]]
    errors[:20] = [None] * 20
    beside = -(torch.arange(rollouts.response_ids.shape[1]) == 2).float().expand(60, -1)
    audit = credit.audit_labels(rollouts, {"beside": beside, "grpo": "grpo"}, errors, steps)
    table = audit.table.set_index("estimator")
    assert table.loc["beside", ["responses", "auroc", "top_hit"]].tolist() == [40, 1, 1]
    assert table.loc["grpo", ["auroc", "top_hit"]].tolist() == pytest.approx([0.5, 1 / 3])


@pytest.mark.parametrize(
    ("errors", "message"),
    [([[(0, 99)]] * 60, "no span of it"), ([(0, 1)] * 60, "no span of it"), ([None] * 60, "more labels"), ([[]], "60")],
)
def test_refusals(errors, message):
    with pytest.raises(CreditError, match=message):
        credit.audit_labels(labelled(lambda rng, count: 0)[0], ["grpo"], errors)
