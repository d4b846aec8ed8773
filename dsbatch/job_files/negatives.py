"""Contrastive jobs, whose loss takes the other samples of a forward pass as negatives.

Accumulation adds no negatives. So other sizes change such a loss, even where they keep the global batch.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dsbatch.batch import Sizes
from dsbatch.errors import DsbatchError, UnreadableError
from dsbatch.job_files.folders import first_file
from dsbatch.job_files.syntax.document import leaves
from dsbatch.job_files.syntax.reading import read_text

Scope = Literal["one rank", "all ranks", "unknown"]

_GATHERS = re.compile(
    r"neg\w*_(cross|x|across)_|cross_(device|gpu|rank|batch)_neg|gather_(across|with_grad|neg)"
)
_KEYS = re.compile(
    r"in_?batch_neg|info_?nce|contrastive|grad_cache|local_loss|train_n_passages|train_group_size"
    r"|hard_negative|num_negatives"
)
_LOSS_KEYS = re.compile(r"(loss|objective|criterion)(_(type|name|fn|func|function|class))?")
_LOSSES = re.compile(
    r"info_?nce|contrastive|multiple_?negatives|mnrl|gist_?embed|co_?sent|nt_?xent|sup_?con|(open_?)?clip_?loss"
    r"|siglip|batch_?(all|hard|semi_?hard)\w{0,12}triplet|in_?batch"
)
_PROGRAMS = re.compile(
    r"flagembedding|flag_embedding|tevatron|sentence[-_]?transformers|sbert|gritlm|simcse|simclr|colbert"
    r"|colpali|pylate|contrastive|bi[-_]?encoder|retriever|siglip|pretrain_ict"
    r"|(?<![a-z])(clip|dpr|moco|embed(der|dings?)?)(?![a-z])"
)
_RERANKERS = re.compile(r"rerank|cross[-_]?encoder")
"""These score each query against its own passages alone."""
_LOSS_IN_CODE = re.compile(
    r"^[^#\n]*?(MultipleNegatives\w*Loss|GISTEmbedLoss|CoSENTLoss|AnglELoss|OnlineContrastiveLoss"
    r"|Batch\w{3,20}TripletLoss|MegaBatchMarginLoss|InBatchNegatives|InfoNCE|NTXent|ClipLoss|SigLipLoss"
    r"|(?<=from )(FlagEmbedding\S*embedder|tevatron\.retriever))",
    re.MULTILINE,
)
_OFF = ("false", "0", "no", "none")


@dataclass(frozen=True)
class Negatives:
    evidence: str
    """The flag, key or program that shows the job to be contrastive."""
    scope: Scope
    """The ranks whose micro-batches the loss is over."""

    @property
    def explanation(self) -> str:
        return f"The job has in-batch negatives ({self.evidence}), and accumulation adds none."

    def change(self, before: Mapping[str, int], after: Sizes) -> str | None:
        """How the sizes change the loss, as a sentence. None if they keep it."""
        lead = self.explanation
        micro_batch, ranks = before.get("micro_batch"), before.get("data_parallel")
        if not micro_batch or (not ranks and self.scope != "one rank"):
            return f"{lead} Its earlier sizes are unknown, so its loss may change."
        pools = {
            "one rank": ("a micro-batch", micro_batch, after.micro_batch),
            "all ranks": (
                "micro-batch × ranks",
                micro_batch * (ranks or 1),
                after.micro_batch * after.data_parallel,
            ),
        }
        for scope, (what, old, new) in pools.items():
            if old != new and self.scope in (scope, "unknown"):
                verb = "is" if self.scope == scope else "may be"
                return f"{lead} Its loss {verb} over {what}, which would go from {old} samples to {new}."
        return None

    def keeping(self, before: Mapping[str, int], sizes: Sizes) -> Sizes | None:
        """The sizes with this global batch and these ranks that keep the loss, if there are any."""
        micro_batch = before.get("micro_batch", 0)
        if self.scope == "all ranks":
            micro_batch = micro_batch * before.get("data_parallel", 0) // sizes.data_parallel
        if not micro_batch or sizes.per_rank % micro_batch:
            return None
        kept = Sizes(micro_batch, sizes.per_rank // micro_batch, sizes.data_parallel)
        return None if self.change(before, kept) else kept


def keeping_the_loss(
    negatives: Negatives | None, before: Mapping[str, int], sizes: Sizes, asked: Mapping[str, int]
) -> tuple[Sizes, list[str]]:
    """`sizes`, or others that keep the negatives, and warnings. Raises unless a change is `asked` for."""
    if not negatives or not (cause := negatives.change(before, sizes)):
        return sizes, []
    if {"micro_batch", "accumulation"} <= asked.keys():
        return sizes, [cause]
    kept = negatives.keeping(before, sizes)
    is_free = not asked.keys() & {"micro_batch", "accumulation"}
    if kept and is_free and kept.micro_batch <= asked.get("max_micro_batch", before["micro_batch"]):
        return kept, []
    both = f"--micro-batch {sizes.micro_batch} and --accumulation {sizes.accumulation}"
    fix = f"To accept another loss, give both {both}."
    if kept:
        fix = f"To keep the loss, give --micro-batch {kept.micro_batch}, if that fits in memory. {fix}"
    elif "data_parallel" not in before:
        fix = f"Give the earlier number of GPUs with --from-gpus. {fix}"
    raise DsbatchError(f"{cause} So nothing is written. {fix}")


def negatives_of(
    settings: dict[str, Any],
    program: str,
    environment: Mapping[str, str],
    folder: Path,
    launch_folders: Sequence[Path] = (),
) -> Negatives | None:
    """What a job's flags or keys, and its program, show of in-batch negatives.

    `folder` is the job's. If a script changes folder, its program is looked for in `launch_folders` instead.
    """
    values = {}
    for path, setting in leaves(settings):
        if setting is not None and not isinstance(setting, list):
            values[path[-1][:200].replace("-", "_").lower()] = str(setting)[:200].lower()
    if gathering := next(filter(_GATHERS.search, values), None):
        scopes: dict[str, Scope] = {"true": "all ranks", "1": "all ranks", "false": "one rank"}
        return Negatives(gathering[:60], scopes.get(values[gathering], "unknown"))
    if values.get("task_type") == "embedding" or values.get("loss_type") == "infonce":
        return _of_swift(values.get("loss_type", "infonce"), environment)
    if _RERANKERS.search(program.lower()):
        return None
    if match := re.search(r"FlagEmbedding[./](finetune[./]embedder|baai_general_embedding|BGE_M3)", program):
        return Negatives(match[0], "one rank")
    if found := _of_code(program, folder, launch_folders):
        return found
    for key, value in values.items():
        if _KEYS.search(key) and value not in _OFF:
            return Negatives(key[:60], "unknown")
        if _LOSS_KEYS.fullmatch(key) and _LOSSES.search(value):
            return Negatives(f"{key} {value[:60]}", "unknown")
    # The folders far above a program say nothing of it.
    name = "/".join(program.partition(" ")[0].split("/")[-3:])
    return Negatives(name[-80:], "unknown") if _PROGRAMS.search(name.lower()) else None


def _of_swift(loss: str, environment: Mapping[str, str]) -> Negatives | None:
    """ms-swift's InfoNCE gathers all ranks. Its `cosine_similarity` and `contrastive` score pairs alone."""
    if loss in ("cosine_similarity", "contrastive"):
        return None
    if loss == "infonce":
        is_off = environment.get("INFONCE_USE_BATCH", "").lower() in _OFF
        return None if is_off else Negatives("loss_type infonce", "all ranks")
    return Negatives("task_type embedding", "one rank" if loss == "online_contrastive" else "unknown")


def _of_code(program: str, folder: Path, launch_folders: Sequence[Path]) -> Negatives | None:
    name = program.partition(" ")[0]
    paths = [Path(name), folder / name]
    if launch_folders:
        found = first_file(launch_folders, name)
        paths = [Path(found)] if found else []
    for path in paths if name.endswith(".py") else ():
        with suppress(UnreadableError, OSError, ValueError):
            code = read_text(str(path), "")[0] if path.is_file() else ""
            if match := _LOSS_IN_CODE.search(code):
                is_local = "sentence_transformers" in code and "gather" not in code
                gathers = re.search(r"^[^#\n]*gather_across_devices ?= ?True", code, re.MULTILINE)
                scope: Scope = "all ranks" if gathers else "one rank" if is_local else "unknown"
                return Negatives(f"{match[1][:60]} in {path.name}", scope)
    return None
