"""axolotl, which has its own names for the Trainer's sizes, and its own device mesh."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from dsbatch.batch import divisors
from dsbatch.job_files.findings import GPUS, Finding, Setting, error
from dsbatch.job_files.offers import gpu_counts, nearest_first, setting
from dsbatch.job_files.scripts.launcher import Role, Way, visible_devices
from dsbatch.job_files.shell.state import Call
from dsbatch.job_files.shell.text import Text
from dsbatch.job_files.tools.base import Rule
from dsbatch.job_files.tools.grpo import small_group_error
from dsbatch.job_files.tools.options import Options
from dsbatch.job_files.tools.shared_values import shared_value_findings
from dsbatch.job_files.tools.trainer import ACCUMULATION, AUTOTP, Trainer

_MICRO, _PER_RANK = "micro_batch_size", "batch_size"
_SHARD, _REPLICATE, _EXPERT = "dp_shard_size", "dp_replicate_size", "expert_parallel_size"
_GROUP, _GENERATION_BATCH = "trl.num_generations", "trl.generation_batch_size"


class Axolotl(Trainer):
    name = "axolotl"
    program = r"(^|/)axolotl train$|^axolotl\.cli\.train "
    batch_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "micro_batch": (_MICRO,),
        "accumulation": (ACCUMULATION,),
    }
    defaults: ClassVar[Mapping[str, int]] = {"micro_batch": 1, "accumulation": 1}
    split_keys: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "tp": ("tensor_parallel_size", AUTOTP),
        "cp": ("context_parallel_size", "sequence_parallel_degree"),
    }
    other_sizes = (_PER_RANK, _SHARD, _REPLICATE, _EXPERT, _GROUP, _GENERATION_BATCH)
    dependent_keys = (_SHARD, _REPLICATE)
    world_keys = ("ray_num_workers",)

    def claims(self, options: Options) -> bool:
        return options.has("base_model") and any(map(options.has, (_MICRO, "datasets", "sequence_len")))

    def refusal(self, options: Options) -> str | None:
        if options.has(_PER_RANK) and not options.has(ACCUMULATION):
            return (
                f"gives axolotl {_PER_RANK} and no {ACCUMULATION}, and what that means differs between "
                f"axolotl's releases. Replace it with {ACCUMULATION}."
            )
        return super().refusal(options)

    def own_ways(self, call: Call, words: Sequence[Text]) -> Sequence[Way]:
        if words[0].chars.rpartition("/")[2] != "axolotl":
            return ()
        return super().own_ways(call, words) or [{Role.DEVICES: visible_devices(call)}]

    def rules(self) -> Sequence[Rule]:
        return (
            self.deepspeed_findings,
            shared_value_findings,
            _key_findings,
            self._packing,
            self._mesh,
            self._generations,
        )

    def dependent_changes(self, old: Options, new: Options) -> dict[str, Setting]:
        """Scale the data-parallel dimensions of the mesh, replicas first, as they cost no memory."""
        if not any(self._mesh(new)):
            return {}
        ranks, changes = self._mesh_ranks(new), dict[str, Setting]()
        shard = math.gcd(ranks, new.split(_SHARD)) if new.split(_REPLICATE) > 1 else ranks
        for key, size in ((_SHARD, shard), (_REPLICATE, ranks // shard if new.has(_SHARD) else ranks)):
            if new.split(key) not in (1, size):
                changes[key] = size
        return changes

    def _mesh_ranks(self, options: Options) -> int:
        """The ranks that are left for the two data-parallel dimensions."""
        return max(1, self.sizes(options).data_parallel // options.split(_EXPERT))

    def _mesh(self, options: Options) -> Iterator[Finding]:
        ranks, gpus = self.sizes(options).data_parallel, options.size(GPUS)
        expert, shard, replicate = map(options.split, (_EXPERT, _SHARD, _REPLICATE))
        if ranks % expert:
            cause = f"{_EXPERT} {expert} does not divide the {ranks} data-parallel ranks."
            fitting = setting(_EXPERT, *nearest_first(divisors(ranks), expert))
            yield error(_EXPERT, cause, fitting, gpu_counts(gpus, expert * gpus // ranks))
            return
        ranks //= expert
        # axolotl fills in a dimension that is left out, and ignores dp_shard_size once no rank is left.
        is_fsdp = bool(options.value("fsdp") or options.value("fsdp_config"))
        is_open = (is_fsdp and min(shard, replicate) == 1) or (not options.has(_SHARD) and replicate == 1)
        is_valid = ranks == replicate or (is_open and ranks % (shard * replicate) == 0)
        if not is_valid and not (is_fsdp and ranks == shard * replicate):
            key = _SHARD if options.has(_SHARD) and (shard > 1 or replicate == 1) else _REPLICATE
            cause = f"{_SHARD} {shard} × {_REPLICATE} {replicate} does not fit {ranks} ranks."
            cause += f" {_SHARD} also needs fsdp_config." * (shard > 1 and not is_fsdp)
            both = (((_SHARD, False), (_REPLICATE, False)),)
            yield error(key, cause, setting(key, *nearest_first(divisors(ranks), options.split(key))), both)

    def _packing(self, options: Options) -> Iterator[Finding]:
        is_split = self.splits(options)["cp"] > 1 and options.value("sample_packing") is True
        if is_split and (own := self.stated(options))["micro_batch"] > 1:
            cause = f"sample_packing with context parallelism needs {_MICRO} 1."
            yield error(_MICRO, cause, (((_MICRO, 1), (ACCUMULATION, math.prod(own.values()))),))

    def _generations(self, options: Options) -> Iterator[Finding]:
        """axolotl is stricter than TRL: the batch of one rank must hold a whole group for every rank."""
        if options.value("rl") != "grpo" or not options.has(_GROUP):
            return
        if (group := options.size(_GROUP)) < 2:
            yield small_group_error(_GROUP)
            return
        own, gpus = self.stated(options), options.gpus or 1
        if options.has(_GENERATION_BATCH):
            key, unit, total, how = _GENERATION_BATCH, 1, options.size(_GENERATION_BATCH), _GENERATION_BATCH
        else:
            key, unit, how = ACCUMULATION, own["micro_batch"], f"{_MICRO} × {ACCUMULATION}"
            total = unit * own["accumulation"]
        if total % group or total < group * gpus:
            cause = f"{how} is {total}. axolotl needs a multiple of {_GROUP} {group}"
            cause += f" that is at least {group * gpus}, a group for each rank." if gpus > 1 else "."
            step = math.lcm(unit, group)
            better = -(-max(total, group * gpus) // step) * step // unit
            groups = (size for size in divisors(total)[1:] if size * gpus <= total)
            yield error(
                _GROUP, cause, setting(key, better), setting(_GROUP, *nearest_first(groups, group)[:1])
            )


def _key_findings(options: Options) -> Iterator[Finding]:
    if options.has(_PER_RANK):
        yield error(
            _PER_RANK, f"axolotl refuses {_PER_RANK} beside {ACCUMULATION}.", setting(_PER_RANK, False)
        )
    elif not options.is_open and (missing := [key for key in (_MICRO, ACCUMULATION) if not options.has(key)]):
        cause = f"axolotl needs both {_MICRO} and {ACCUMULATION}."
        yield error(missing[0], cause, (tuple((key, 1) for key in missing),))
