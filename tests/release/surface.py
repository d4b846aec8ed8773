"""What programs can rely on, as data. `python surface.py` prints it for whichever dsbatch it imports."""

import dataclasses
import inspect
import json
from importlib import import_module

import typer

import dsbatch
from dsbatch.cli import COMMANDS
from dsbatch.job_files.deepspeed.schema import schema
from dsbatch.runtime.entry import main


def parameters(function):
    return [
        {"name": each.name, "kind": each.kind.name}
        | ({} if each.default is each.empty else {"default": repr(each.default)})
        for each in inspect.signature(function).parameters.values()
    ]


def members(kind):
    """A method's parameters, and null for a field or a property."""
    own = {
        name: value
        for base in kind.__mro__
        if "dsbatch" in base.__module__
        for name, value in vars(base).items()
    }
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    found = {field.name: None for field in fields}
    for name, value in own.items():
        if not name.startswith("_"):
            found[name] = parameters(value) if inspect.isfunction(value) else None
    return found


def flags(name):
    app = typer.Typer(add_completion=False)
    app.command()(getattr(import_module(f"dsbatch.cli.{name}"), name))
    return {
        word if each.param_type_name == "option" else f"argument {place}": {
            "required": each.required,
            "takes_a_value": not getattr(each, "is_flag", False),
            "default": repr(getattr(each.default, "value", each.default)),
        }
        for place, each in enumerate(typer.main.get_command(app).params)
        for word in each.opts
    }


def job_keys(section, prefix="dsbatch"):
    return [
        name
        for key, inner in section.get("properties", {}).items()
        for name in (f"{prefix}.{key}", *job_keys(inner, f"{prefix}.{key}"))
    ]


def surface():
    public = {name: getattr(dsbatch, name) for name in dsbatch.__all__}
    monitor = vars(inspect.getmodule(dsbatch.attach))["Monitor"]
    classes = {name: each for name, each in public.items() if inspect.isclass(each)}
    functions = {name: each for name, each in public.items() if name not in classes}
    functions |= {"Sizes": dsbatch.Sizes, "dsbatch.runtime.entry.main": main}
    returned = {"Monitor": monitor, "Step": vars(inspect.getmodule(monitor))["Step"]}
    return {
        "functions": {name: parameters(each) for name, each in functions.items()},
        "classes": {name: members(each) for name, each in (classes | returned).items()},
        "bases": {name: [base.__name__ for base in each.__mro__] for name, each in classes.items()},
        "commands": {name: flags(name) for name in COMMANDS},
        "job_keys": job_keys(schema()["properties"]["dsbatch"]),
    }


if __name__ == "__main__":
    print(json.dumps(surface(), indent=1))
