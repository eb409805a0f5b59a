import pytest


@pytest.fixture
def quick(settings, tmp_path):
    """Any model and reward, so the oracle is sampled."""
    shared = {key: value for key, value in settings.items() if key != "steps"}
    return shared | {"batches": 3, "samples": 8, "store": tmp_path / "store"}
