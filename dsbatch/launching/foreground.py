"""Running a user's command as if it had been started in place of this process."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from signal import SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2

from dsbatch.launching.orphans import ending_with_this_process


def run_in_foreground(command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Pass signals on to the command, and return its exit status as a shell would."""
    process, early = None, []

    def pass_on(number: int, _: object) -> None:
        if not process:
            early.append(number)
        elif number not in (SIGINT, SIGQUIT) or not _has_the_terminal():
            process.send_signal(number)

    for number in (SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2):
        if signal.getsignal(number) != signal.SIG_IGN:  # As under nohup. The command inherits that.
            signal.signal(number, pass_on)
    process = subprocess.Popen(command, env=environment, close_fds=False)
    for waiting in early:
        process.send_signal(waiting)
    with ending_with_this_process(process.pid):
        code = process.wait()
    return 128 - code if code < 0 else code


def _has_the_terminal() -> bool:
    """If so, Ctrl-C reaches the command by itself. A second SIGINT would cut its clean-up short."""
    for descriptor in range(3):
        with suppress(OSError):
            return os.tcgetpgrp(descriptor) == os.getpgrp()
    return False
