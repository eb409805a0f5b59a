import pytest

import credit


@pytest.fixture
def train(settings, tmp_path):
    return lambda out="run", **changes: credit.train(**settings | changes, out=tmp_path / out)
