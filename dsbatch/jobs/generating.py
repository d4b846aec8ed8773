"""Write sizes into a new config, or into a user's own."""

import json
from dataclasses import dataclass
from itertools import combinations
from typing import Any

from dsbatch.batch import SizeError, Sizes, data_parallel, solve
from dsbatch.jobs.document import Document, KeyPath
from dsbatch.jobs.editing import with_values
from dsbatch.jobs.hjson_syntax import parse_hjson
from dsbatch.jobs.sizes import (
    ACCUMULATION_KEY,
    GLOBAL_KEY,
    MICRO_KEY,
    Layout,
    launched_sizes,
    size_keys,
    stated_sizes,
)


@dataclass(frozen=True)
class Generated:
    document: Document
    sizes: Sizes


def new_config(layout: Layout, asked: dict[str, int]) -> Generated:
    """A config of just the three sizes. `asked` holds `solve`'s arguments."""
    sizes = solve(**layout.resolved({}), **asked)
    return Generated(parse_hjson("config", json.dumps(size_keys(sizes), indent=2) + "\n"), sizes)


def resized_config(base: Document, layout: Layout, asked: dict[str, int]) -> Generated:
    """`base` with sizes that work on `layout`. What is not asked for stays as near to `base` as it can."""
    parallel = layout.resolved(base.data)
    sizes = solve(**parallel, **_completed(asked, stated_sizes(base.data), data_parallel(**parallel)))
    values: dict[KeyPath, int] = {(key,): value for key, value in _keys_to_write(base.data, sizes).items()}
    job = base.data.get("dsbatch")
    if isinstance(job, dict) and job.get("stages", 1) != parallel["pp"]:
        values["dsbatch", "stages"] = parallel["pp"]
    return Generated(with_values(base, values), sizes)


def _completed(asked: dict[str, int], stated: dict[str, int], ranks: int) -> dict[str, int]:
    if "accumulation" in asked and "micro_batch" in asked:
        return asked
    total = asked.get("global_batch") or stated.get("global_batch")
    if total is None:
        kept = {name: size for name, size in stated.items() if name not in asked}
        if "max_micro_batch" in asked and "micro_batch" in stated:
            total = stated["micro_batch"] * (asked | kept).get("accumulation", 1) * ranks
        else:
            return kept | asked
    if asked.keys() & {"micro_batch", "accumulation", "max_micro_batch"}:
        return {"global_batch": total} | asked
    own = stated.get("global_batch", total) // (ranks * stated.get("accumulation", 1))
    return {"global_batch": total, "max_micro_batch": stated.get("micro_batch", max(1, own))}


def _keys_to_write(config: dict[str, Any], sizes: Sizes) -> dict[str, int]:
    """The batch keys that the file has, and as few more as it takes to say the sizes."""
    values = size_keys(sizes)
    present = [key for key in values if config.get(key) is not None]
    # The accumulation comes last, as Lightning refuses a config that has it.
    absent = [key for key in (MICRO_KEY, GLOBAL_KEY, ACCUMULATION_KEY) if key not in present]
    for added in (keys for number in range(len(absent)) for keys in combinations(absent, number)):
        written = {key: values[key] for key in (*present, *added)}
        try:
            if launched_sizes(written, Layout(sizes.data_parallel)) == sizes:
                return written
        except SizeError:
            continue
    return values
