"""How long to leave something alone after it has failed."""

_GROWTH = 4
_CALM_STEPS = 50
"""After this many steps with no failure, the next pause is short again. So failures cost 2% at most."""


class Pause:
    """It lasts for the step that failed, and four times as long with each failure that follows soon."""

    def __init__(self) -> None:
        self._steps = self._end = 0

    def start(self, step: int) -> None:
        is_repeat = self._steps and step < self._end + _CALM_STEPS
        self._steps = self._steps * _GROWTH if is_repeat else 1
        self._end = step + self._steps

    def is_on(self, step: int) -> bool:
        return step < self._end
