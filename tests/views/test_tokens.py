import pytest

import credit
from credit import CreditError, Rollouts
from tests.helpers import random_lists
from tests.scorers import AWKWARD, FAMILIES, trained_tokenizer
from tests.views.helpers import awkward


@pytest.mark.parametrize("family", FAMILIES)
def test_tokens_join_to_the_text_as_it_was_written_whatever_the_tokenizer_loses(family):
    assert list(map("".join, awkward(family).tokens())) == AWKWARD


@pytest.mark.parametrize("family", ["bytes", "metaspace"])
def test_sampled_ids_are_decoded_with_their_special_tokens_and_survive_saving(family, tmp_path):
    tokenizer = trained_tokenizer(family)
    ids = [[*tokenizer(text, add_special_tokens=False)["input_ids"], 1] for text in (" so great", " a😀 中")]
    rollouts = Rollouts.from_lists(ids, [0, 1], [0, 0], [tokenizer("The")["input_ids"]] * 2).with_tokenizer(tokenizer)
    assert list(map("".join, rollouts.tokens())) == [" so great<eos>", " a😀 中<eos>"]
    assert list(map(len, rollouts.tokens())) == list(map(len, ids))
    rollouts.save(tmp_path / "saved.parquet")
    assert Rollouts.load(tmp_path / "saved.parquet")[1].tokens() == rollouts.tokens()[1:]
    with pytest.raises(CreditError, match="another tokenizer"):
        Rollouts.load(tmp_path / "saved.parquet", trained_tokenizer("wordpiece"))


def test_the_frame_has_a_row_per_token():
    rollouts = Rollouts.from_lists(**random_lists(0, gaps=True, shortest=0))
    result = credit.estimate(rollouts, "tempo")
    frame = result.to_frame()
    assert len(frame) == rollouts.response_lengths.sum()
    for name, values in (
        ("advantages", result.advantages),
        ("td", result.details["td"]),
        ("token_id", rollouts.response_ids),
    ):
        assert frame[name].tolist() == values[frame["response"].tolist(), frame["position"].tolist()].tolist()
