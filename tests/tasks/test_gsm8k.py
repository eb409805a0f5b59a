import json

import pytest

from credit import CreditError
from credit.rewards.math_answer import math_answer
from credit.tasks.gsm8k import GSM8K, answer_format
from credit.text.prompts import as_examples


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
    _, held_out = task.data()
    examples = task.prepare(as_examples(held_out, "question"))
    assert examples[0]["prompt"].startswith("A test question?\nThink")
    with pytest.raises(CreditError, match="needs the column 'answer'"):
        task.prepare(as_examples(["How many?"]))
