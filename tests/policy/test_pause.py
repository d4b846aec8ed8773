from dsbatch.policy.pause import Pause


def failing_steps(fails, steps):
    pause, failed = Pause(), []
    for step in range(steps):
        if not pause.is_on(step) and fails(step):
            pause.start(step)
            failed.append(step)
    return failed


def test_what_always_fails_is_tried_ever_less_often():
    assert failing_steps(lambda _: True, 1000) == [0, 1, 5, 21, 85, 341]


def test_rare_failures_cost_only_their_own_steps():
    assert failing_steps(lambda step: step % 100 in (0, 1), 1000)[-2:] == [900, 901]
