"""Puts each Python process of a launch on the emulated machine, as soon as it imports torch or pynvml."""

import atexit
import sys
from contextlib import ExitStack
from importlib.machinery import PathFinder

from tests.emulated_gpu.driver import Machine, patch_nvml

_machine = Machine.inherited()
_undo = ExitStack()
atexit.register(_undo.close)  # Otherwise C++ drops the modes when Python is already gone.


def _patch(module):
    if module.__name__ == "pynvml":
        patch_nvml(module, _machine, _undo)
    elif _machine.visible_gpus():
        from tests.emulated_gpu.patches import patch_torch

        patch_torch(_machine, _undo)


class _PatchingFinder:
    def find_spec(self, name, path, target=None):
        spec = PathFinder.find_spec(name, path) if name in ("torch", "pynvml") else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                _patch(module)

            spec.loader.exec_module = execute_and_patch
        return spec


sys.meta_path.insert(0, _PatchingFinder())
