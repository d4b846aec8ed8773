"""The two ways in which Hugging Face's Trainer counts ranks under tensor and sequence parallelism.

Ranks that share a batch count once in the global batch that it trains with and logs. But it requires the
config's `train_batch_size` to count every rank.
"""

import os
from contextlib import suppress
from dataclasses import replace

from dsbatch.errors import DsbatchError
from dsbatch.job_files.deepspeed import accelerate
from dsbatch.job_files.layout import AUTOTP_KEY, Layout, count, stated_parallel_sizes
from dsbatch.job_files.syntax.document import Document, lookup
from dsbatch.job_files.syntax.reading import read_document
from dsbatch.tune.command import Command
from dsbatch.tune.targets.base import Request

_ULYSSES = "parallelism_config_sp_size"
"""As accelerate's key and flag, and in capitals as its environment variable."""


def training_layout(layout: Layout, document: Document, request: Request, command: Command) -> Layout:
    """`layout`, with AutoTP and Ulysses wherever the job sets them."""
    files = [document]
    if path := command.value("--config_file"):
        with suppress(DsbatchError):  # It is a placeholder, or a flag of the user's script.
            files.append(read_document(path))
    given = [
        command.value(f"--{_ULYSSES}"),
        *(lookup(file.data, "parallelism_config", _ULYSSES) for file in files),
        {**os.environ, **request.environment}.get(_ULYSSES.upper()),
    ]
    autotp = count(lookup(accelerate.deepspeed_part(document).data, *AUTOTP_KEY))
    return replace(
        layout, tp=layout.tp or autotp, cp=layout.cp or next(filter(None, map(count, given)), None)
    )


def config_layout(layout: Layout, document: Document) -> Layout:
    """The layout by which the config's sizes are written and checked."""
    config = accelerate.deepspeed_part(document).data
    return replace(layout, **{name: None for name in ("tp", "cp") if not stated_parallel_sizes(config, name)})
