import pytest

import credit
from credit import Rollouts
from tests.helpers import random_lists, seeds


@seeds
def test_the_tree_holds_tempos_values(seed):
    rollouts = Rollouts.from_lists(**random_lists(seed, binary=False))
    details = credit.estimate(rollouts, "tempo").details
    nodes = rollouts.tree(group=2).to_frame()
    for node in nodes[1:].itertuples():
        for row in node.responses:
            assert float(details["prefix_value"][row, node.start]) == pytest.approx(node.value, abs=1e-5)
            assert float(details["td"][row, node.start]) == pytest.approx(node.change, abs=1e-5)
    for row in nodes["responses"][0]:
        path = [node.text for node in nodes[1:].itertuples() if row in node.responses]
        assert "".join(path) == "".join(rollouts.tokens()[row])
