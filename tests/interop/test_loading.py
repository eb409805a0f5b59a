import pytest

from credit import CreditError, Rollouts
from credit.interop import loading, records, tables
from tests.helpers import ROOT
from tests.interop.helpers import CSV, DICTS, summary
from tests.scorers import trained_tokenizer


def test_logged_ids_are_used_if_they_spell_the_text(load):
    sampled_ids = trained_tokenizer("bytes").convert_tokens_to_ids([*"great", "<eos>"])
    row = {"prompt": "Q", "response": "great", "reward": 1, "ids": sampled_ids}
    exact = load("a.jsonl", [row])
    other = load("a.jsonl", [row | {"ids": [5, 6]}])
    assert (exact.response_ids.tolist(), exact.retokenized) == ([sampled_ids], False)
    assert (summary(other), other.retokenized) == ([("Q", "great", 1)], True)


@pytest.mark.parametrize(
    ("module", "limit", "value"), [(tables, "MAX_ROWS", 3), (records, "MAX_CHARACTERS", 5), (loading, "MAX_CELLS", 20)]
)
@pytest.mark.parametrize(("name", "content"), [("a.csv", CSV), ("a.jsonl", DICTS), ("a.parquet", DICTS)])
def test_a_file_over_a_limit_is_refused(load, monkeypatch, module, limit, value, name, content):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(CreditError, match="limit"):
        load(name, content)


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_opens_stored_credit_of_format_one(model_folder, suffix):
    rollouts = Rollouts.load(ROOT / f"tests/stored/credit-v1{suffix}", model_folder)
    assert summary(rollouts) == [("a", "b c", 1), ("a", "b d e", 0), ("d", "f", None)]
    assert rollouts.groups.tolist() == [0, 0, 1]
