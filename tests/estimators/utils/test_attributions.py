import numpy as np
import pytest

from credit.estimators.utils.attributions import LimeWeights
from tests.helpers import reference_cases

pytest.importorskip("captum")


@reference_cases("lime")
def test_lime_matches_the_reference(case):
    inputs = case["inputs"]
    for masks, scores, expected in zip(
        inputs["masks"], inputs["mask_scores"], case["expected"]["attributions"], strict=True
    ):
        weights = LimeWeights(**case["params"]).fit(np.array(masks), lambda _, scores=scores: np.array(scores))
        assert weights == pytest.approx(expected, abs=1e-5)


def test_lime_draws_its_masks_as_the_lime_library_does():
    seen = []

    def record(masks):
        seen.append(masks)
        return np.zeros(len(masks))

    LimeWeights(budget=4001).explain(record, num_players=4, content_hash=0)
    (masks,) = seen
    assert masks[0].all()
    assert np.bincount(masks[1:].sum(1).astype(int), minlength=5) / 4000 == pytest.approx([0.25] * 4 + [0], abs=0.03)
    assert masks[1:].mean(0) == pytest.approx([1.5 / 4] * 4, abs=0.03)
