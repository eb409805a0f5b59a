import pandas as pd
import pytest

import credit
from credit.training.evaluation import pass_at_k
from tests.helpers import batch


def test_pass_at_k():
    rollouts = batch([[1]] * 8, [1, 0, 0, 0, 1, 1, 0.2, None], [0] * 4 + [1] * 4)
    assert [pass_at_k(rollouts, k, 0.5) for k in (1, 2, 4)] == pytest.approx([(1 / 4 + 2 / 3) / 2, (1 / 2 + 1) / 2, 1])


def test_several_files_are_read_and_measured_apart(settings, tmp_path, caplog):
    def by_answer(answer, log_metric):
        log_metric("calls", 1)
        return answer

    files = []
    for name, count, answer in (("math", 10, 1.0), ("aime", 3, 0.0)):
        files.append(str(tmp_path / f"{name}.parquet"))
        pd.DataFrame({"prompt": [f"u {word}" for word in "abcdefghij"[:count]], "answer": answer}).to_parquet(files[-1])
    data = [{"prompt": "u a", "answer": 0.5}]
    options = settings | {"data": data, "reward": by_answer, "steps": 1}
    first, _ = credit.train(**options, eval_data=files, eval_prompts=6, out=tmp_path / "run").evaluations

    assert (first["math/reward"], first["aime/reward"], first["reward/calls"]) == (1, 0, 1)
    assert first["reward"] == pytest.approx(6 / 9)
    assert "Only the first 6 of the 10 prompts in math" in caplog.text
    assert "1 of the 3 prompts evaluated in aime are also training prompts" in caplog.text


def test_a_target_without_evaluation_is_refused(settings, tmp_path):
    with pytest.raises(credit.CreditError, match="Raise eval_prompts"):
        credit.train(**settings, held_out=1, eval_prompts=0, target=0.9, out=tmp_path)


def test_a_setting_that_nothing_reads_draws_a_warning(settings, tmp_path, caplog):
    credit.train(**settings | {"steps": 1}, critic_lr=0.1, out=tmp_path)
    assert "critic_lr=0.1 has no effect" in caplog.text
