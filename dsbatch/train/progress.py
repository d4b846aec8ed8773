"""What rank 0 shows while it trains: a live bar on a terminal, and a line now and then in a log."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from rich.console import Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from dsbatch.records.run import Step
from dsbatch.terminal import console, plain
from dsbatch.units import counted, format_bytes

_REDRAW_SECONDS = 0.25
_LOG_SECONDS = 10


@contextmanager
def showing_progress(total: Callable[[], int], *, enabled: bool) -> Iterator[Callable[[Step], None]]:
    """Yield a function to call with each step. It draws inside that call, so no thread slows training.

    `total` gives the steps of the whole run, which change with the global batch.
    """
    if not enabled:
        yield lambda step: None
        return
    out = console()
    bar = Progress("step", MofNCompleteColumn(), BarColumn(), TimeRemainingColumn(), console=out)
    task = bar.add_task("", total=total())
    live = Live(console=out, auto_refresh=False, transient=True)
    recent: deque[Step] = deque(maxlen=8)
    drawn = -math.inf

    def show(step: Step) -> None:
        nonlocal drawn
        total_steps = total()
        if step.change:
            line = (
                f"step {step.step}: {_change(recent[-1] if recent else None, step)}, {step.change['message']}"
            )
            style = "yellow" if "memory" in step.change["reason"] else "cyan"
            out.print(plain(line, style), soft_wrap=not out.is_terminal)
            recent.clear()
        recent.append(step)
        pause = _REDRAW_SECONDS if out.is_interactive else _LOG_SECONDS
        if time.monotonic() - drawn >= pause or step.step == total_steps - 1:
            drawn = time.monotonic()
            learning, memory = _status(recent)
            if out.is_interactive:
                bar.update(task, completed=step.step + 1, total=total_steps)
                live.update(Group(bar.get_renderable(), learning, memory), refresh=True)
            else:
                out.print(f"step {step.step} of {total_steps}: {learning}; {memory}", soft_wrap=True)

    def show_if_possible(step: Step) -> None:
        with suppress(OSError):  # The log's disk may be full, which is no reason to stop training.
            show(step)

    if out.is_interactive:
        live.start()
        out.show_cursor(True)  # A launcher ends a rank by signal, which would leave the cursor hidden.
    try:
        yield show_if_possible
    finally:
        live.stop()


def _change(before: Step | None, step: Step) -> str:
    if step.token_budget:
        return f"token budget {step.token_budget}"
    if before is None:
        return f"micro-batch {step.micro_batch}"
    sizes = {"cuts": "cuts", "global batch": "global_batch", "micro-batch": "micro_batch"}
    pairs = {name: (getattr(before, key), getattr(step, key)) for name, key in sizes.items()}
    return ", ".join(f"{name} {old} → {new}" for name, (old, new) in pairs.items() if old != new)


def _status(recent: deque[Step]) -> tuple[str, str]:
    step = recent[-1]
    speed = sum(each.samples for each in recent) / sum(each.seconds for each in recent)
    loss = "not finite" if step.loss is None else f"{step.loss:.4f}"
    peak, budget = step.fullest
    sizes = f"micro-batch {step.micro_batch} × {step.accumulation}"
    if step.token_budget:
        sizes = f"{counted(step.accumulation, 'micro-batch')} of up to {step.token_budget} tokens"
    return (
        f"epoch {step.epoch}, loss {loss}, {speed:.0f} samples/s",
        f"{sizes}, peak {format_bytes(peak)} of {format_bytes(budget)}",
    )
