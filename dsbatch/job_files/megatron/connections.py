"""CUDA_DEVICE_MAX_CONNECTIONS, which Megatron asserts on.

A script tells neither the GPU nor the caller's environment, so only what fails on any GPU is an error.
"""

from collections.abc import Iterator
from contextlib import suppress

from dsbatch.job_files.findings import Finding, Level
from dsbatch.job_files.megatron.arguments import CP, TP, Arguments
from dsbatch.job_files.megatron.forks.base import CONNECTIONS
from dsbatch.job_files.megatron.script import Script
from dsbatch.job_files.shell.text import GAP
from dsbatch.job_files.syntax.values import UnknownError

_FSDP = ("use-megatron-fsdp", "use-torch-fsdp2")


def connection_findings(script: Script, arguments: Arguments) -> Iterator[Finding]:
    fork = arguments.fork
    own = fork.variable(script.launches[-1], CONNECTIONS)
    if arguments.is_deepspeed or GAP in (own or ""):
        return
    value = fork.default_connections if own is None else own
    with suppress(UnknownError):
        if fsdp := next(filter(arguments.has, _FSDP), None):
            if value == "1":
                level: Level = "warning" if own is None else "error"
                source = f", which is what {fork.name} sets by default" * (own is None)
                cause = f"{fork.spelled(fsdp)} does not start with {CONNECTIONS}=1{source}."
                yield Finding(level, (fsdp,), cause, f"Export {CONNECTIONS}=32.")
        elif (
            arguments.tp * arguments.cp > 1
            and value != "1"
            and not fork.default_connections  # Such a fork does not run Megatron-LM's assertion.
            and not arguments.has("overlap-moe-expert-parallel-comm")
        ):
            flag, kind = (TP, "tensor") if arguments.tp > 1 else (CP, "context")
            state = "the script does not export it" if own is None else f'it is "{own[:20]}"'
            cause = (
                f"On GPUs before Blackwell, Megatron starts with {kind} parallelism only if "
                f"{CONNECTIONS} is 1, and {state}."
            )
            hint = f" If the environment sets it, give --env {CONNECTIONS}=1." * (own is None)
            yield Finding("warning", (flag,), cause, f"Export {CONNECTIONS}=1.{hint}")
