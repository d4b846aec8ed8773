import pytest

from dsbatch.policy.speed_search import SpeedSearch

TIMED = {8: (1.0, 1.0, 1.0)}


@pytest.mark.parametrize(
    ("predicted", "steps_left", "trial"), [(1.1, 100, 16), (1.1, 8, None), (0.5, 2, 16), (0.95, 1, None)]
)
def test_a_size_is_timed_only_if_the_steps_that_are_left_can_repay_it(predicted, steps_left, trial):
    search = SpeedSearch(TIMED, expected={8: 1.0, 16: predicted}, steps_left=steps_left)
    assert search.next_trial(8, [8, 16]) == trial


def test_with_no_profile_the_search_stops_before_the_last_steps():
    assert SpeedSearch(TIMED, steps_left=10).next_trial(8, [8, 16]) == 16
    assert SpeedSearch(TIMED, steps_left=2).next_trial(8, [8, 16]) is None
