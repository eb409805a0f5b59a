import json

import pytest
import torch

from credit import CreditError
from credit.tasks import Task
from credit.tasks.arithmetic_chain import WORDS, ArithmeticChain, chain_answer
from credit.tasks.gsm8k import GSM8K, answer_format, math_answer
from credit.text.prompts import as_examples


@pytest.mark.parametrize(
    ("response", "reward"),
    [
        ("so +1 3 next *3 4 so +2 1 then *2 2 <eos>", 1),
        ("so +1 0 so *3 0 so +2 0 so *2 2 <eos>", 1),
        ("so +1 3 so *3 4 so +2 1 so *2 3 <eos>", 0),
        ("so +1 3 so +3 4 so +2 1 so *2 2 <eos>", 0),
        ("so +1 3 <pad> *3 4 so +2 1 so *2 2 <eos>", 0),
        ("so +1 3 so *3 4 so +2 1 so *2 2 so", 0),
        ("2 <eos>", 0),
    ],
)
def test_chain_grading(response, reward):
    assert chain_answer(["2 +1 *3 +2 *2 ="], [[WORDS.index(word) for word in response.split()]]) == [reward]


@pytest.mark.parametrize("fillers", [1, 3])
def test_the_teacher_is_right_half_the_time_and_never_sees_held_out_prompts(fillers):
    torch.manual_seed(0)
    task = ArithmeticChain(fillers)
    (train, held_out), ids = task.data(), task.demonstrations(4000)
    assert (len(set(train)), len(set(held_out) - set(train))) == (5968, 512)
    prompts = [" ".join(WORDS[token] for token in row) for row in ids[:, :6].tolist()]
    assert set(prompts) <= set(train)
    assert len(ids[:, 6:-1:3].unique()) == fillers
    assert 0.48 < sum(chain_answer(prompts, ids[:, 6:].tolist())) / len(ids) < 0.58


def test_sentiment_holds_out_its_own_prompts():
    train, held_out = Task.build("sentiment").data()
    assert (len(set(train)), len(set(held_out) - set(train))) == (32, 16)


def test_gsm8k_grading():
    completions = [
        "3 + 4 = 7. The answer is 1080.",
        r"So $\boxed{1080}$",
        "It costs $1,080.00",
        "The answer is 108.",
        "",
    ]
    assert math_answer(completions, ["Add 80.\n#### 1,080"] * 5) == [1, 1, 1, 0, 0]
    assert math_answer([[{"role": "assistant", "content": "The answer is -3"}]] * 2, ["#### -3", 3]) == [1, 0]
    assert answer_format(completions) == pytest.approx([0.2, 0, 0, 0.1, 0])


def test_gsm8k_through_datasets(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    folder = tmp_path / "copy"
    folder.mkdir()
    for split in ("train", "test"):
        (folder / f"{split}.jsonl").write_text(json.dumps({"question": f"A {split} question?", "answer": "#### 1"}))
    files = [{"split": split, "path": f"{split}.jsonl"} for split in ("train", "test")]
    (folder / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'main', 'data_files': files}])}\n---\n"
    )
    task = GSM8K(dataset=str(folder))
    assert task.prepare(as_examples(task.data()[1], "question"))[0]["prompt"].startswith("A test question?\nThink")
    with pytest.raises(CreditError, match="needs the column 'answer'"):
        task.prepare(as_examples(["How many?"]))
