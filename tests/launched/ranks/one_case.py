"""`one_case.py MODULE KEY FOLDER` joins the ranks, and calls one of the module's `CASES` on each.

Rank 0 saves what the call returns. The module is imported after joining, and so can ask for its rank.
"""

import sys
from ast import literal_eval
from importlib import import_module
from pathlib import Path

import torch

from dsbatch.train.joining import joined
from tests.launched.reference import make_exact

module, key, folder = sys.argv[1:]
with joined():
    make_exact()
    result = import_module(module).CASES[literal_eval(key)]()
    if torch.distributed.get_rank() == 0:
        torch.save(result, Path(folder, "result.pt"))
