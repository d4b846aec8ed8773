"""Errors that a user can fix. Each message gives the cause and the fix, and needs no traceback."""

import errno
import re
from collections.abc import Iterable
from difflib import get_close_matches

_OUT_OF_MEMORY = re.compile(
    r"""
      MemoryError | Out\ [Oo]f\ [Mm]emory | (CUDA|HIP|[Ee]rror|[Ff]ailure).*[ ']out\ of\ memory
    | CUDA_ERROR_OUT_OF_MEMORY | cudaErrorMemoryAllocation
    | _ALLOC(ATION)?_FAILED                                      # cuBLAS, cuDNN, cuFFT, cuSPARSE, cuRAND
    | Failed\ to\ (CUDA\ (host\ )?)?[cm]?alloc\ (async\ )?\d+\ bytes     # NCCL
    | [Cc]an(no|')t\ allocate\ memory | bad_alloc | oom[-_]kill  # The host
    | could\ not\ create\ a\ primitive$                          # oneDNN
    """,
    re.VERBOSE | re.MULTILINE,
)


class DsbatchError(Exception):
    """The base class of dsbatch's errors: a failed check, a failed run, or invalid batch sizes."""

    exit_code = 1


class UnreadableError(DsbatchError):
    """A file or a flag that cannot be read."""

    exit_code = 2


class SettingError(DsbatchError, ValueError):
    """An argument or a setting that cannot work."""


class OutOfMemoryError(DsbatchError):
    """An OOM that the ranks cannot recover from. A new launch with a smaller micro-batch may succeed."""

    def __init__(self, cause: str) -> None:
        super().__init__(f"{cause} Start again with a smaller micro-batch.")
        self.cause = cause


class LoaderWorkerError(DsbatchError, RuntimeError):
    def __init__(self, ending: str) -> None:
        super().__init__(
            f"A loader worker was killed, or crashed, with {ending}. The usual cause is too little memory or "
            "shared memory (/dev/shm): lower num_workers or prefetch_factor. With num_workers 0, the "
            "dataset's own error is shown."
        )


def from_os_error(error: OSError) -> UnreadableError:
    """For an error of the operating system that no caller had more to say about."""
    place = f"{error.filename}: " if error.filename else ""
    is_full = error.errno in (errno.ENOSPC, errno.EDQUOT)
    fix = (
        "Free some space, also in the temporary folder, and run it again"
        if is_full
        else "Check the paths that you gave"
    )
    return UnreadableError(f"{place}{error.strerror or one_line(error)}. {fix}.")


def nearest_word(word: str, known: Iterable[str], min_similarity: float) -> str | None:
    return next(iter(get_close_matches(word[:100].lower(), list(known), n=1, cutoff=min_similarity)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest match in `known`, or lists the choices if none is close."""
    choices = list(known)
    if near := nearest_word(word, choices, 0.6):
        return f'Did you mean "{near}"?'
    return f"Use one of: {', '.join(choices[:12])}{', …' * (len(choices) > 12)}."


def one_line(error: BaseException) -> str:
    """An exception's type and message on one line, shortened so that it can be quoted in a sentence."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400].rstrip('.')}"


def is_out_of_memory(error: BaseException) -> bool:
    """True for an OOM error. It matches the message, as most libraries raise a plain `RuntimeError`."""
    if isinstance(error, DsbatchError):
        return False
    return isinstance(error, MemoryError) or reports_out_of_memory(f"{type(error).__name__}: {error}")


def reports_out_of_memory(text: str) -> bool:
    """Whether an exception's text, or a line of a log, reports a failed allocation."""
    return bool(_OUT_OF_MEMORY.search(text))
