"""Imported once, by the process that forks the tracing processes."""

import gc
import os
import warnings

os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
os.environ["TORCHDYNAMO_DISABLE"] = "1"  # Or DeepSpeed imports the compiler in every fork, for two seconds.
warnings.simplefilter("ignore")
for _descriptor in (1, 2):  # The libraries print at will. Errors go back through a pipe.
    os.dup2(os.open(os.devnull, os.O_WRONLY), _descriptor)
gc.disable()

import peft  # noqa: E402, F401
import torch.testing._internal.distributed.fake_pg  # noqa: E402, F401
import transformers.models.llama.modeling_llama  # noqa: E402, F401

import dsbatch.fit.hugging_face.tracing.calls  # noqa: E402, F401

gc.freeze()  # So that no collection copies the pages that the forks share.
gc.enable()
