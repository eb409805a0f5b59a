import pytest

from credit.core.costs import CostMeter, Costs


def test_a_measurement_holds_what_was_charged_during_it_and_nothing_else():
    meter = CostMeter()
    meter.charge(Costs(responses=100))

    def outer():
        meter.charge(Costs(responses=1, tokens=5))
        _, inner_costs = meter.measure(lambda: meter.charge(Costs(tokens=2, reward_calls=3)))
        return inner_costs

    inner_costs, outer_costs = meter.measure(outer)
    assert inner_costs == Costs(tokens=2, reward_calls=3)
    assert outer_costs == Costs(responses=1, tokens=7, reward_calls=3)


def test_work_that_fails_is_not_charged_to_the_next():
    meter = CostMeter()

    def fails():
        meter.charge(Costs(responses=1))
        raise OSError

    with pytest.raises(OSError):
        meter.measure(fails)
    assert meter.measure(lambda: "done") == ("done", Costs())
