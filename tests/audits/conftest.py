import pytest


@pytest.fixture
def quick(settings):
    """Any model and reward, so the oracle is sampled."""
    return {key: value for key, value in settings.items() if key != "steps"} | {"batches": 3, "samples": 8}
