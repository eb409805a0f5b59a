import pytest

from credit import CreditError, Rollouts, estimate
from credit.interop import batch_size, data_file, records
from tests.helpers import ROOT, Counting, share_of_even_ids
from tests.interop.helpers import CSV, DICTS, lines, summary
from tests.policies import policy_of
from tests.scorers import trained_tokenizer


def test_logged_ids_are_used_if_they_spell_the_text(load):
    sampled_ids = trained_tokenizer("bytes").convert_tokens_to_ids([*"great", "<eos>"])
    row = {"prompt": "Q", "response": "great", "reward": 1, "ids": sampled_ids}
    exact = load("a.jsonl", [row])
    other = load("a.jsonl", [row | {"ids": [5, 6]}])
    assert (exact.response_ids.tolist(), exact.retokenized) == ([sampled_ids], False)
    assert (summary(other), other.retokenized) == ([("Q", "great", 1)], True)


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [(data_file, "MAX_ROWS", 3), (records, "MAX_CHARACTERS", 5), (batch_size, "MAX_CELLS", 20)],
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


def test_games_with_one_opening_prompt_are_told_apart(load):
    rows = [{"example_id": number // 2, "prompt": "Guess.", "completion": "teal", "reward": 1} for number in range(4)]
    assert load("a.jsonl", rows).groups.tolist() == [0, 0, 1, 1]
    numbered_rows = [row | {"example_id": number} for number, row in enumerate(rows)]
    assert load("a.jsonl", numbered_rows).groups.tolist() == [0, 0, 0, 0]


def test_a_field_that_the_template_drops_draws_a_warning(load, caplog):
    response = [{"role": "assistant", "content": "teal", "reasoning_content": "Perhaps blue"}]
    load("a.jsonl", [{"prompt": "Guess.", "completion": response, "reward": 1}])
    assert "leaves out the reasoning_content" in caplog.text


def test_plain_shards_share_their_groups(tmp_path):
    for name, prompts in {"0": "AB", "1": "BC", "2-retry": "A"}.items():
        (tmp_path / f"{name}.jsonl").write_text(lines({"prompt": p, "response": name, "reward": 1} for p in prompts))
    assert Rollouts.load(tmp_path, trained_tokenizer("bytes")).groups.tolist() == [0, 1, 1, 2, 0]


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_our_own_files_reload_unchanged(suffix, tmp_path):
    policy = policy_of()
    played = policy.play(Counting, [{"group": "x"}, {"group": "y"}], 3, max_turns=2, max_new_tokens=2, temperature=0.5)
    sampled = policy.sample([[2, 3], [4]], 2, share_of_even_ids, max_new_tokens=3, temperature=0.5, seed=0)
    for rollouts in (played, sampled[[3, 2, 1]]):
        estimate(rollouts).save(tmp_path / f"a{suffix}")
        loaded = Rollouts.load(tmp_path / f"a{suffix}", policy.tokenizer).to(rollouts.device)
        for name in ("prompt_keys", "temperature", "retokenized", "columns"):
            assert getattr(loaded, name) == getattr(rollouts, name)
        for name in ("groups", "truncated", "rewards", "prompt_lengths"):
            assert getattr(loaded, name).tolist() == getattr(rollouts, name).tolist()
        assert loaded.prompt_of(0) == rollouts.prompt_of(0)
        assert loaded.tokens() == rollouts.tokens()
        for name, values in rollouts.signals.items():
            assert loaded.unpad(loaded.signals[name]) == rollouts.unpad(values)


def test_an_edited_export_is_read_as_it_now_stands(load, tmp_path):
    estimate(load("a.jsonl", DICTS)).save(tmp_path / "credit.jsonl")
    edited = (tmp_path / "credit.jsonl").read_text().replace('"completion": "007"', '"completion": "great"')
    assert summary(load("b.jsonl", edited))[2] == ("Q; 1", "great", 0)


def test_one_very_long_response_is_refused_with_its_line(load):
    rows = [{"prompt": "Q", "response": "x" * (32_768 if line == 7 else 30), "reward": 1} for line in range(1, 2001)]
    with pytest.raises(CreditError, match=r"line 7: this response has 32,768 tokens.*--allow-padding"):
        load("a.jsonl", rows)


def test_padding_can_be_allowed(load, monkeypatch):
    monkeypatch.setattr(batch_size, "_HARMLESS_CELLS", 100)
    rows = [{"prompt": "Q", "response": "x" * length, "reward": 1} for length in [1000] + [1] * 99]
    with pytest.raises(CreditError, match="line 1"):
        load("a.jsonl", rows)
    assert load("a.jsonl", rows, allow_padding=True).response_ids.shape == (100, 1000)
