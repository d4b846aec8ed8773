"""What rank 0 shows while it trains: a live bar on a terminal, and a line now and then in a log."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from dsbatch.records import Step
from dsbatch.terminal import console, plain
from dsbatch.units import format_bytes

_REDRAW_SECONDS = 0.25
_LOG_SECONDS = 10


@contextmanager
def showing_progress(total_steps: int, *, enabled: bool) -> Iterator[Callable[[Step], None]]:
    """Yield a function to call with each step. It draws in that call: no thread competes with training."""
    if not enabled:
        yield lambda step: None
        return
    out = console()
    bar = Progress("step", MofNCompleteColumn(), BarColumn(), TimeRemainingColumn(), console=out)
    task = bar.add_task("", total=total_steps)
    live = Live(console=out, auto_refresh=False, transient=True)
    recent: deque[Step] = deque(maxlen=8)
    drawn = -math.inf

    def show(step: Step) -> None:
        nonlocal drawn
        if step.change:
            before = recent[-1].micro_batch
            line = f"step {step.step}: micro-batch {before} → {step.micro_batch}, {step.change['message']}"
            style = "yellow" if step.change["reason"] == "memory" else "cyan"
            out.print(plain(line, style), soft_wrap=not out.is_terminal)
            recent.clear()
        recent.append(step)
        pause = _REDRAW_SECONDS if out.is_interactive else _LOG_SECONDS
        if time.monotonic() - drawn >= pause or step.step == total_steps - 1:
            drawn = time.monotonic()
            learning, memory = _status(recent)
            if out.is_interactive:
                bar.update(task, completed=step.step + 1)
                live.update(Group(bar.get_renderable(), learning, memory), refresh=True)
            else:
                out.print(f"step {step.step} of {total_steps}: {learning}; {memory}", soft_wrap=True)

    if out.is_interactive:
        live.start()
        out.show_cursor(True)  # A launcher ends a rank by signal, which would leave it hidden.
    try:
        yield show
    finally:
        live.stop()


def _status(recent: deque[Step]) -> tuple[str, str]:
    step = recent[-1]
    speed = sum(each.samples for each in recent) / sum(each.seconds for each in recent)
    loss = "not finite" if step.loss is None else f"{step.loss:.4f}"
    peak, budget = step.fullest
    return (
        f"epoch {step.epoch}, loss {loss}, {speed:.0f} samples/s",
        f"micro-batch {step.micro_batch} × {step.accumulation}, "
        f"peak {format_bytes(peak)} of {format_bytes(budget)}",
    )
