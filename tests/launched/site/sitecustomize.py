"""Python imports this at start-up in each process of a launch."""

import os
import sys

from tests import fork_server

_LAUNCHERS = "deepspeed", "deepspeed.launcher.launch", "torchrun"

_is_rank = "RANK" in os.environ
if _is_rank and "DSBATCH_SHARE_GPU" in os.environ:  # This puts the ranks of any program on one GPU.
    from dsbatch.device.cluster import export_rank_variables

    export_rank_variables()
_is_launcher = any(word.rpartition("/")[2] in _LAUNCHERS for word in sys.orig_argv[1:4])
if fork_server.VARIABLE in os.environ and (_is_rank or _is_launcher):
    fork_server.hand_over(os.environ[fork_server.VARIABLE], sys.orig_argv[1:])
if "EMULATED_MACHINE" in os.environ:
    import tests.emulated_gpu.startup  # noqa: F401
