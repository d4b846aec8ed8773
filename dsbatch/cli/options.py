"""Flags that several commands share."""

import json
from typing import Annotated, Any

from typer import Option

from dsbatch.batch import MAX_SIZE
from dsbatch.launching.devices import Device


def size_option(*names: str, text: str) -> Any:
    return Option(*names, min=1, max=MAX_SIZE, metavar="N", help=text, show_default=False)


Gpus = Annotated[int, size_option("--gpus", text="Ranks over all nodes.")]
Pp = Annotated[int | None, size_option("--pp", text="Pipeline stages, if the file does not say.")]
Tp = Annotated[int | None, size_option("--tp", text="Tensor-parallel size, if the file does not say.")]
Cp = Annotated[int | None, size_option("--cp", text="Context- or sequence-parallel size, likewise.")]
Config = Annotated[str, Option("--config", metavar="JOB", help="A job file, or the name of a template.")]
Overrides = Annotated[
    list[str] | None, Option("--set", metavar="KEY.PATH=VALUE", help="Override a key of the job. May repeat.")
]
DeviceChoice = Annotated[Device, Option("--device", help="auto takes GPUs, or CPU ranks if there is none.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace finished results.")]
AsJson = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]


def print_json(content: Any) -> None:
    print(json.dumps(content, indent=2))
