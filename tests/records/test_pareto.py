from dsbatch.records.candidates import Candidate
from dsbatch.records.pareto import choose, mark_front


def candidate(speed, *peaks, global_batch=100, budget=None):
    budgets = budget and [budget] * len(peaks)
    return Candidate(
        1, 1, global_batch, seconds_per_step=global_batch / speed, peak_bytes=[*peaks], budget_bytes=budgets
    )


def test_the_front_is_over_samples_per_second_and_the_highest_peak():
    candidates = [
        candidate(100, 50, 10),
        candidate(100, 50, 10),
        candidate(100, 10, 60),
        candidate(200, 70, global_batch=1000),
        candidate(50, 20),
        candidate(40, 20),
        Candidate(1, 1, 1, error="failed"),
    ]
    assert [each.pareto for each in mark_front(candidates)] == [True, True, False, True, True, False, False]


def test_the_choices_are_among_those_that_fit():
    over, fast, near, far = (
        candidate(*pair, budget=95) for pair in [(300, 99), (200, 90), (191, 70), (189, 10)]
    )
    choices = choose([far, near, fast, over])
    assert (choices.fastest, choices.recommended, choices.leanest) == (fast, near, far)
    assert choose([over]) is None
