import pytest

import credit
from credit.sweeps.grid import expand
from tests.helpers import ROOT


def test_a_points_folder_depends_on_its_values_alone():
    first = expand(None, {"preset": "chain", "grid": {"lr": ["1e-4"], "estimator": ["grpo"]}, "seeds": "1"})
    later = expand(None, {"preset": "chain", "grid": {"seed": [5, 0], "estimator": ["gae", "grpo"], "lr": [0.0001]}})
    assert first[0].name == later[-1].name
    named = {"ppo": {"estimator": "gae", "epochs": 2}, "prime": {"recipe": "prime"}}
    ppo, prime = expand(None, {"preset": "chain", "base": {"epochs": 3}, "grid": {"method": named}})
    assert (ppo.values, ppo.plan.config.epochs, prime.plan.config.epochs) == ({"method": "ppo"}, 2, 3)


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*/*.yaml")), ids=lambda path: path.stem)
def test_the_sweep_files_are_valid(path):
    if path.stem.endswith("_search"):
        assert credit.search(path, dry_run=True) == []
    else:
        assert len(credit.sweep(path, dry_run=True).status) > 1
    assert path.parent.name != "papers" or "NOT RUN" in path.read_text()
