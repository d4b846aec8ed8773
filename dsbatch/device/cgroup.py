"""The memory limit that a container or a batch system has put on this process. Free of torch."""

import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

# The names of the limit, the usage, and the part of the usage that is file cache, which the kernel drops
# first.
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
_V2 = ("memory.max", "memory.current", "inactive_file")
_UNLIMITED = 2**62


@dataclass(frozen=True)
class Cgroups:
    levels: list[tuple[Path, tuple[str, str, str]]]
    """The process's own group and those above it, any of which may have a limit."""

    @classmethod
    def own(
        cls, membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
    ) -> "Cgroups":
        levels = []
        with suppress(OSError):
            for line in membership.read_text().splitlines():
                _, controllers, path = line.split(":", 2)
                if not controllers or "memory" in controllers.split(","):
                    group, names = PurePosixPath(path.lstrip("/")), _V1 if controllers else _V2
                    folders = (root / controllers / level for level in (group, *group.parents))
                    levels += [(folder, names) for folder in folders if (folder / names[0]).exists()]
        return cls(levels)

    def capped(self, machine_bytes: int, free_bytes: int) -> tuple[int, int]:
        """The total and the free bytes of the machine, each lowered to what the cgroup limits allow."""
        for folder, (limit_file, use_file, cache_key) in self.levels:
            with suppress(OSError, ValueError):  # "max" is no limit.
                if (limit := int((folder / limit_file).read_text())) < _UNLIMITED:
                    machine_bytes = min(machine_bytes, limit)
                    cache = re.search(
                        rf"^{cache_key} (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE
                    )
                    used = int((folder / use_file).read_text()) - (int(cache[1]) if cache else 0)
                    free_bytes = min(free_bytes, max(0, limit - used))
        return machine_bytes, min(free_bytes, machine_bytes)
