"""ZenFlow's intervals, and the offload that it builds on."""

from collections.abc import Iterator

from dsbatch.job_files.deepspeed.startup.launch import ZERO, Launch, finding
from dsbatch.job_files.findings import Finding
from dsbatch.job_files.offers import deleting, setting
from dsbatch.job_files.sizes import ACCUMULATION_KEY
from dsbatch.job_files.syntax.document import lookup

_SECTION = (ZERO, "zenflow")
_STRATEGY, _SELECT, _UPDATE = (
    (*_SECTION, key) for key in ("select_strategy", "select_interval", "update_interval")
)


def interval_findings(launch: Launch) -> Iterator[Finding]:
    if not isinstance(launch.value(*_SECTION), dict):
        return
    strategy = launch.value(*_STRATEGY, default="auto")
    select, update = launch.number(*_SELECT), launch.number(*_UPDATE)
    for path, is_whole in ((_SELECT, select is not None), (_UPDATE, update is not None and update > 0)):
        if launch.value(*path) is not None and not is_whole:
            cause = f'zenflow.{path[-1]} must be "auto" or a whole number from 1, with no quotes.'
            yield finding("error", path, cause, deleting(path), setting(path, max(1, update or 1)))
            return
    if strategy not in ("auto", "step", "epoch"):
        cause = 'zenflow.select_strategy must be "auto", "step" or "epoch".'
        yield finding("error", _STRATEGY, cause, setting(_STRATEGY, "auto", "step", "epoch"))
    elif strategy == "auto" and select is not None:
        cause = 'zenflow.select_interval is a number, which DeepSpeed refuses with select_strategy "auto".'
        yield finding("error", _SELECT, cause, deleting(_SELECT), setting(_STRATEGY, "step", "epoch"))
    elif strategy != "auto" and select is None:
        cause = f'zenflow.select_strategy "{strategy}" needs a number as select_interval.'
        interval = update if update and strategy == "step" else 1
        yield finding("error", _STRATEGY, cause, setting(_SELECT, interval), deleting(_STRATEGY))
    elif strategy == "step" and select and update and select < update:
        cause = f"zenflow.select_interval {select} is below update_interval {update}."
        yield finding("error", _SELECT, cause, setting(_SELECT, update), setting(_UPDATE, select))


def accumulation_findings(launch: Launch) -> Iterator[Finding]:
    update, own = launch.number(*_UPDATE), launch.number(ACCUMULATION_KEY)
    if update and own and update > 0 and own not in (1, update):
        cause = f"ZenFlow replaces {ACCUMULATION_KEY} {own} with its update_interval, {update}."
        yield Finding("warning", _UPDATE, cause, "Make the two equal.")


def offload_findings(launch: Launch) -> Iterator[Finding]:
    if not isinstance(launch.value(*_SECTION), dict) or launch.stage not in (1, 2, 3):
        return
    device, overlap = (ZERO, "offload_optimizer", "device"), (ZERO, "overlap_comm")
    is_left_to_auto = "auto" in (lookup(launch.config, *device), lookup(launch.config, *device[:2]))
    if launch.stage < 3 and not launch.offload_device("offload_optimizer") and not is_left_to_auto:
        cause = f"ZenFlow at ZeRO stage {launch.stage} needs the optimizer offloaded to the CPU."
        yield finding("error", _SECTION, cause, setting(device, "cpu"), deleting(_SECTION))
    path = (*_SECTION, "offload")
    if launch.value(*path) is True and launch.value(*overlap, default=launch.stage == 3) is False:
        cause = "zenflow.offload needs overlap_comm, which is off."
        yield finding("error", path, cause, setting(overlap, True), deleting(path))


RULES = (interval_findings, accumulation_findings, offload_findings)
