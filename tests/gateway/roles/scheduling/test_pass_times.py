import pytest

from sdcp.roles.scheduling.pass_times import PassTimes


def test_the_floor_and_the_cost_of_a_row_survive_an_outlier():
    times = PassTimes()
    for rows, seconds in [(100, 0.9), (1, 0.06), (1, 0.06), (1, 3), (5, 0.065), (20, 0.19)]:
        times.record(rows, seconds)
    assert (times.floor_s, times.row_s) == pytest.approx((0.06, 0.009))


def test_rows_are_assumed_cheap_until_a_large_pass_has_run():
    times = PassTimes()
    times.record(1, 0.064)
    assert times.row_s == pytest.approx(0.004)
