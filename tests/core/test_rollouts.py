import dataclasses
import datetime
import pickle

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from credit import CreditError, Rollouts
from tests.helpers import ROOT, tiny_tokenizer


def varied():
    rollouts = Rollouts.from_lists(
        [[5, 6, 2], [], [7]],
        [0.1, None, True],
        ["b", "a", "b"],
        prompts=[[1, 2], [3], [1, 2]],
        action_mask=[[1, 0, 1], [], [1]],
        truncated=[False, False, True],
        temperature=0.7,
        entropy=[[0.5, 0.25, 1], [], [2]],
        turn=[[0, 0, 1], [], [0]],
        hidden=[[[1.0, 2], [3, 4], [5, 6]], [], [[7, 8]]],
        answer=["007", "NA", None],
        spans=[[1, 2], [], [3, 4]],
    )
    return rollouts.with_columns(
        reward=["a", 1, [2.5]], meta=[{"a": 1}, {}, {"b": "é"}], day=[datetime.date(2020, 1, 2)] * 3, none=[{}] * 3
    )


def assert_same(first, second):
    for field in dataclasses.fields(Rollouts):
        a, b = getattr(first, field.name), getattr(second, field.name)
        if isinstance(a, torch.Tensor) or field.name == "signals":
            torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
        elif field.name != "origin":
            assert a == b


def test_from_lists_pads_and_tells_signals_from_columns():
    rollouts = varied()
    assert rollouts.response_ids.tolist() == [[5, 6, 2], [0, 0, 0], [7, 0, 0]]
    assert rollouts.action_mask.tolist() == [[True, False, True], [False] * 3, [True, False, False]]
    assert rollouts.groups.tolist() == [1, 0, 1]
    assert rollouts.prompt_keys[0] == rollouts.prompt_keys[2] != rollouts.prompt_keys[1]
    shapes = {name: tuple(signal.shape) for name, signal in rollouts.signals.items()}
    assert shapes == {"entropy": (3, 3), "turn": (3, 3), "hidden": (3, 3, 2)}
    assert rollouts.columns["spans"] == ([1, 2], [], [3, 4])


def test_takes_arrays_and_tensors():
    rollouts = Rollouts.from_lists(
        [torch.tensor([1, 2]), np.array([3])],
        torch.tensor([1.0, 0.0]),
        np.array(["x", "x"]),
        entropy=[torch.ones(2, dtype=torch.bfloat16, requires_grad=True), np.ones(1)],
    )
    assert_same(rollouts, Rollouts.from_lists([[1, 2], [3]], [1, 0], ["x", "x"], entropy=[[1.0, 1.0], [1.0]]))


def test_tensors_in_a_list_of_groups_are_compared_by_value():
    assert Rollouts.from_lists([[1], [2]], [1, 0], list(torch.tensor([4, 4]))).groups.tolist() == [4, 4]


def test_slicing_keeps_everything():
    picked = varied()[[2, 0]]
    assert picked.unpad(picked.signals["turn"]) == [[0], [0, 0, 1]]
    assert picked.columns["answer"] == (None, "007")
    assert (picked.truncated.tolist(), picked.temperature) == ([True, False], 0.7)
    assert len(varied()[1]) == 1


def test_cannot_be_changed_but_can_be_sent_to_another_process():
    rollouts = varied()
    with pytest.raises(TypeError, match="with_signals"):
        rollouts.signals["entropy"] = None
    with pytest.raises(dataclasses.FrozenInstanceError):
        rollouts.rewards = None
    assert_same(pickle.loads(pickle.dumps(rollouts)), rollouts)


@pytest.mark.parametrize("rollouts", [varied(), Rollouts.from_lists([[], []], [0, 1], [0, 0], entropy=[[], []])])
def test_round_trip(rollouts, tmp_path):
    rollouts.save(tmp_path / "a.parquet")
    assert_same(Rollouts.load(tmp_path / "a.parquet"), rollouts)
    assert [path.name for path in tmp_path.iterdir()] == ["a.parquet"]


def test_opens_a_stored_file_of_format_one():
    assert_same(Rollouts.load(ROOT / "tests/stored/rollouts-v1.parquet"), varied())


def test_load_names_what_is_wrong(tmp_path):
    (tmp_path / "text.parquet").write_text("hello")
    pq.write_table(pa.table({"a": [1]}), tmp_path / "other.parquet")
    pq.write_table(pa.table({"a": [1]}, metadata={"token-credit": '{"format_version": 99}'}), tmp_path / "newer")
    for name, message in {
        "text.parquet": "Cannot read",
        "gone": "does not exist",
        "other.parquet": "no column 'prompt'",
        "newer": "Upgrade",
    }.items():
        with pytest.raises(CreditError, match=message):
            Rollouts.load(tmp_path / name)


def test_text_is_labelled_as_retokenized_for_good(tmp_path):
    rollouts = Rollouts.from_texts(tiny_tokenizer(), ["a", "b", "a"], ["c d", "e", ""], [1, 0, 0])
    assert rollouts.groups.tolist() == [0, 1, 0]
    assert rollouts.unpad(rollouts.response_ids) == [[4, 5], [6], []]
    rollouts[:2].save(tmp_path / "a.parquet")
    assert Rollouts.load(tmp_path / "a.parquet").retokenized
    assert not varied().retokenized


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"responses": []}, "no responses"),
        ({"responses": ["ab", "c"]}, "from_texts"),
        ({"responses": [[1.5, 2], [3]]}, "token ids"),
        ({"responses": [[-100, 2], [3]]}, "token ids"),
        ({"rewards": [1]}, "rewards has 1 entries for 2"),
        ({"rewards": [1, "0"]}, "response 1 is '0'"),
        ({"rewards": [float("inf"), 0]}, "finite"),
        ({"groups": [0, None]}, "needs a group"),
        ({"groups": [0, float("nan")]}, "needs a group"),
        ({"action_mask": [[1, 2], [1]]}, "only 0 and 1"),
        ({"entropy": [[1.0], [1.0]]}, r"entropy\[0\].*2 tokens"),
        ({"entropy": [[1.0, None], [1.0]]}, "must hold numbers"),
        ({"answer": ["x"]}, "answer has 1 entries"),
        ({"truncated": [True]}, "truncated has 1 entries"),
        ({"temperature": 0}, "positive"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(CreditError, match=message):
        Rollouts.from_lists(**{"responses": [[1, 2], [3]], "rewards": [1, 0], "groups": [0, 0]} | change)
