"""The setting `mismatch`, behind the recipes `tis` and `icepop`."""

import pytest

from tests.estimators.objectives.helpers import check_loss_case, check_same_gradient
from tests.helpers import reference_cases, seeds


@reference_cases("loss_icepop", "loss_tis")
def test_the_loss_and_its_gradient_match_the_reference(case):
    check_loss_case(case)


@pytest.mark.parametrize("kind", ["token", "sequence", "band"])
@seeds
def test_it_changes_nothing_where_sampler_and_trainer_agree(kind, seed):
    check_same_gradient(f"clip(mismatch={kind})", "clip", seed)
