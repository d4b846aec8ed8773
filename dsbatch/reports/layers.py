"""The table of `dsbatch layers`."""

from typing import Any

from dsbatch.reports.tables import table
from dsbatch.terminal import console, plain, say


def print_layers(listed: dict[str, Any]) -> None:
    rows = table(
        "layer", "stage", "modules", "parameters", "output", "bytes", text_columns=("modules", "output")
    )
    for layer in listed["layers"]:
        modules, shapes = layer["modules"], layer["output_shapes"]
        largest: list[int] = max(shapes, key=len, default=[])
        rows.add_row(
            str(layer["layer"]),
            str(layer["stage"]),
            plain(", ".join(modules) if len(modules) < 3 else f"{modules[0]} … {modules[-1]}"),
            f"{layer['parameters']:,}"
            + (" frozen" if layer["parameters"] and not layer["trainable"] else ""),
            ("×".join(map(str, largest)) or "1") + (f" and {len(shapes) - 1} more" if shapes[1:] else ""),
            f"{layer['output_bytes']:,}",
        )
    console().print(rows)
    say("Outputs are for one sample.", "dim")
    if listed["cuts_estimated"]:
        say(
            "The stages are an estimate from FLOP counts. A real launch balances them by measured time.",
            "dim",
        )
