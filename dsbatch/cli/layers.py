"""`dsbatch layers`."""

import sys
from contextlib import redirect_stdout

from dsbatch.cli.options import AnyGpus, AsJson, Config, Overrides, print_json
from dsbatch.job_files.job import job_at_min_world_size, job_for, read_job
from dsbatch.reports.layers import print_layers


def layers(
    config: Config, gpus: AnyGpus = None, overrides: Overrides = None, as_json: AsJson = False
) -> None:
    """Show each layer's parameters, output size and stage."""
    document = read_job(config, overrides or ())
    job = job_for(document, gpus) if gpus else job_at_min_world_size(document)
    with redirect_stdout(sys.stderr):  # A user's factory may print.
        from dsbatch.train.layer_list import list_layers

        listed = list_layers(job)
    (print_json if as_json else print_layers)(listed)
