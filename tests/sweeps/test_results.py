import credit
from tests.helpers import ROOT


def test_opens_a_stored_sweep_of_format_one():
    sweep = credit.load_sweep(ROOT / "tests/stored/sweep-v1")
    assert list(sweep.status.values()) == ["finished", "waiting"]
    assert sweep.to_frame()["estimator"].tolist() == ["grpo", "tempo"]
