import pytest

from credit.training.evaluation import pass_at_k
from tests.helpers import batch


def test_pass_at_k():
    rollouts = batch([[1]] * 8, [1, 0, 0, 0, 1, 1, 0.2, None], [0] * 4 + [1] * 4)
    assert [pass_at_k(rollouts, k, 0.5) for k in (1, 2, 4)] == pytest.approx([(1 / 4 + 2 / 3) / 2, (1 / 2 + 1) / 2, 1])
