from itertools import groupby

import pytest
import torch

from credit import Chain, CreditError, Rollouts, estimate
from tests.helpers import batch
from tests.scorers import FAMILIES, trained_tokenizer


def segments_of(rollouts, settings):
    with_values = rollouts.with_signals(value_before=torch.zeros(rollouts.action_mask.shape))
    return estimate(with_values, f"vineppo({settings})").details["segment"][0].int().tolist()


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


def test_a_delimiter_that_never_occurs_gets_a_warning():
    with pytest.warns(UserWarning, match="each is one segment"):
        segments_of(Rollouts.from_texts(trained_tokenizer("bytes"), ["Say:"], ["So so. I am well!"], [1]), "")
