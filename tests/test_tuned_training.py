import math

import pytest

from experiments.tuned_training import MAX_DOUBLINGS, best_lr, read_records, recorded


@pytest.mark.parametrize(("ideal", "found"), [(1, 1), (4.5, 4), (0.3, 0.25), (1000, 2**MAX_DOUBLINGS)])
def test_the_search_ends_at_the_nearest_doubling(ideal, found):
    assert best_lr(1, lambda lr: abs(math.log(lr / ideal))) == found


def test_a_run_that_two_processes_made_is_recorded_once(tmp_path):
    file = tmp_path / "runs.jsonl"

    def make_slowly():
        recorded(file, {"seed": 1}, lambda: {"maker": "the other"})
        return {"maker": "this"}

    assert recorded(file, {"seed": 1}, make_slowly) == {"seed": 1, "maker": "the other"}
    assert len(read_records(file)) == 1
