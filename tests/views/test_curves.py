import credit
from credit import Rollouts
from tests.helpers import random_lists


def test_a_plot_holds_the_values_on_one_responses_actions():
    rollouts = Rollouts.from_lists(**random_lists(0, gaps=True, shortest=0))
    result = credit.estimate(rollouts, "tempo")
    drawn = result.plot("td", "entropy", response=2).to_frame()
    assert drawn[drawn["name"] == "td"]["value"].tolist() == result.details["td"][2][rollouts.action_mask[2]].tolist()
