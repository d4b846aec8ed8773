"""The speed-ups in Hugging Face's Trainer on two CPU ranks, in a job that has checkpointing on.

Run it as `python -m benchmarks.speedups CASE`. In `uneven` and `even`, each way is a job of its own, and the
jobs take the same steps in turn. `longest` finds the longest sample that trains under one limit on memory.

The expert has set by hand what exists without dsbatch: no checkpointing, TRL's fused head, and no padding.
dsbatch's packing stands in for flash attention there. The "chunking expert" has dsbatch's chunked loss too.
With `--pretrained`, the job is that model under TRL's `SFTTrainer`.
"""

import argparse
import ctypes
import math
import multiprocessing
import resource
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import datasets
import numpy as np
import psutil
import torch
import transformers
import trl.trainer.utils
from torch.nn.utils.rnn import pad_sequence

import dsbatch
from benchmarks.trainer_speed import RANKS, Way, job, race
from dsbatch.device.glibc_heap import keep_freed_memory
from dsbatch.errors import is_out_of_memory
from dsbatch.integrations.speedups.model_calls import ModelCalls
from dsbatch.overrides import override
from dsbatch.policy.speedups import Speedups
from dsbatch.records.step_log import read_steps
from dsbatch.units import MIB

LAYERS = {"hidden_size": 192, "intermediate_size": 1040, "num_hidden_layers": 6}
HEADS = {"num_attention_heads": 3, "num_key_value_heads": 1}
VOCABULARIES = {"0.5B": 8192, "7B": 1800}
"""By the Qwen2.5 whose head has the same part of the layers' FLOPs: 0.38 and 0.08."""
ZERO_3 = {
    "stage3_max_reuse_distance": 800_000,
    "stage3_max_live_parameters": 800_000,
    "stage3_prefetch_bucket_size": 40_000,
    "stage3_param_persistence_threshold": 1_000,
}
"""They are to this model what DeepSpeed's defaults are to one of 7B parameters."""
_AUTO = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
_M_MMAP_THRESHOLD = -3
_TRL_CHUNK, _QWEN_WORDS = 32_768, 151_936
Samples = list[dict[str, torch.Tensor]]
Wrap = Callable[[type], Any]
"""From a trainer's class to the one that a way uses."""


def samples_of(lengths: np.ndarray, words: int) -> Samples:
    """The first 20 to 80% of each is a prompt without labels."""
    random = np.random.default_rng(0)
    samples = []
    for length in lengths:
        tokens = torch.from_numpy(random.integers(1, words, length))
        is_prompt = torch.arange(length) < int(length * random.uniform(0.2, 0.8))
        samples.append({"input_ids": tokens, "labels": tokens.masked_fill(is_prompt, -100)})
    return samples


def collate(samples: Samples) -> dict[str, torch.Tensor]:
    tokens = pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    labels = pad_sequence([sample["labels"] for sample in samples], batch_first=True, padding_value=-100)
    return {"input_ids": tokens, "attention_mask": (tokens != 0).long(), "labels": labels}


def ranks_of(options: argparse.Namespace) -> int:
    return 1 if options.without_deepspeed else RANKS


def racing(base: Any) -> Any:
    """For a way with no monitor. It has nothing to settle, and so skips the work of those steps."""

    class RacingTrainer(base):  # type: ignore[misc]
        def training_step(self, engine: Any, *arguments: Any) -> Any:
            if self.state.global_step < self.skipped_steps:
                return torch.zeros(())
            with ExitStack() as undo:
                if self.is_expert:
                    calls = ModelCalls(engine, engine.module)
                    calls.install(undo, Speedups(chunks_loss=not calls.has_fused_head, packs=True))
                    override(undo, engine, forward=partial(engine.forward, **self.head_options))
                return super().training_step(engine, *arguments)

    return RacingTrainer


def qwen_trainer(options: argparse.Namespace, arguments: dict[str, Any], data: Samples, wrap: Wrap) -> Any:
    settings = transformers.TrainingArguments(**arguments)  # At ZeRO 3 these come before the model.
    torch.manual_seed(0)
    config = transformers.Qwen2Config(
        vocab_size=VOCABULARIES[options.head], tie_word_embeddings=True, use_cache=False, **LAYERS, **HEADS
    )
    return wrap(transformers.Trainer)(transformers.Qwen2ForCausalLM(config), settings, collate, data)


def sft_trainer(options: argparse.Namespace, arguments: dict[str, Any], data: Samples, wrap: Wrap) -> Any:
    datasets.arrow_dataset.generate_fingerprint = lambda _: "none"  # It fails with pyarrow 27.
    datasets.disable_progress_bars()
    rows = [{name: tensor.tolist() for name, tensor in sample.items()} for sample in data]
    settings = trl.SFTConfig(**arguments)
    return wrap(trl.SFTTrainer)(options.pretrained, settings, train_dataset=datasets.Dataset.from_list(rows))


def train(
    options: argparse.Namespace, data: Samples, way: Way, folder: str, after_step: Callable[[], None]
) -> None:
    is_monitored = way.kind in ("dsbatch", "regrouping only")

    class AfterStep(transformers.TrainerCallback):
        def on_step_end(self, _: Any, state: Any, *__: Any, **___: Any) -> None:  # type: ignore[override]
            if state.global_step == options.settling + options.rounds + 1 and state.is_world_process_zero:
                last = read_steps(monitor.output_dir)[-1] if is_monitored else None
                choice = (
                    f", {last.token_budget} tokens, {last.checkpointed_layers} checkpointed" if last else ""
                )
                peak_bytes = max(last.peak_bytes) if last else resource.getrusage(0).ru_maxrss * 1024
                print(f"{way}: peak {peak_bytes / MIB:.0f} MiB{choice}", (last and last.speedups) or "")
            after_step()

    zero = {"stage": options.stage, "reduce_bucket_size": 2e6} | (ZERO_3 if options.stage == 3 else {})
    arguments = {
        "output_dir": folder,
        "deepspeed": dict.fromkeys(_AUTO, "auto")
        | {"zero_optimization": zero, "bf16": {"enabled": options.bf16}},
        "bf16": options.bf16,
        "per_device_train_batch_size": way.batch,
        "gradient_accumulation_steps": min(options.global_batch, len(data)) // ranks_of(options) // way.batch,
        "train_sampling_strategy": "batch_rebalance" if way.kind == "batch_rebalance" else "random",
        "gradient_checkpointing": options.case != "even" and "expert" not in way.kind,
        "num_train_epochs": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }
    if options.without_deepspeed:
        del arguments["deepspeed"]
    make = sft_trainer if options.pretrained else qwen_trainer
    trainer = make(options, arguments, data, (lambda kind: kind) if is_monitored else racing)
    trainer.add_callback(AfterStep)
    trainer.remove_callback(transformers.PrinterCallback)
    vars(trainer).update(skipped_steps=options.settling - 2, is_expert="expert" in way.kind, head_options={})
    if way.kind == "expert" and not options.pretrained:
        trl.trainer.utils.add_fused_lm_head(trainer.model)
        trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = VOCABULARIES[options.head] * _TRL_CHUNK // _QWEN_WORDS
        trainer.head_options = {"fused_lm_head": True}
    if options.case != "longest":
        keep_freed_memory()  # As the monitor does, so that no way pays more page faults than another.
    if is_monitored:
        speedups = (options.speedups or "auto") if way.kind == "dsbatch" else []
        monitor = dsbatch.attach_trainer(trainer, memory_budget=options.memory_budget, speedups=speedups)
    trainer.train()


def longest(options: argparse.Namespace, way: Way) -> int:
    """From the first forward pass on, the kernel refuses a rank more than `room_mib` above what it holds."""

    def work(length: int, pipe: Connection, folder: str) -> None:
        def limit(*_: object) -> None:
            hook.remove()
            if not options.heap:  # Each tensor is then mapped by itself, so the limit counts no holes.
                ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 2**16)
            most_bytes = psutil.Process().memory_info().data + options.room_mib * MIB
            resource.setrlimit(resource.RLIMIT_DATA, (most_bytes, most_bytes))

        hook = torch.nn.modules.module.register_module_forward_pre_hook(limit)
        try:
            train(options, samples_of(np.full(RANKS, length), VOCABULARIES[options.head]), way, folder, int)  # type: ignore[arg-type]
            pipe.send(True)
        except Exception as error:
            if not is_out_of_memory(error) and "out of memory" not in str(error):
                raise
            pipe.send(False)

    low, high = 1024, 16384
    while high > 1.1 * low:
        length = round(math.sqrt(low * high))
        with job(partial(work, length)) as pipes:
            trains = multiprocessing.connection.wait(pipes)[0].recv()  # type: ignore[union-attr]
        low, high = (length, high) if trains else (low, length)
    return low


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=["uneven", "even", "longest"])
    parser.add_argument("--stage", type=int, default=2, help="the ZeRO stage")
    parser.add_argument("--without-deepspeed", action="store_true", help="in uneven and even, on one rank")
    parser.add_argument("--head", choices=VOCABULARIES, default="0.5B")
    parser.add_argument("--pretrained", help="such as HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--speedups", nargs="+", help="turn these on without trials, to settle sooner")
    parser.add_argument("--global-batch", type=int, default=32)
    parser.add_argument("--settling", type=int, default=90, help="the steps before the timed ones")
    parser.add_argument("--rounds", type=int, default=16)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--memory-budget")
    parser.add_argument("--room-mib", type=int, default=300, help="in longest, the limit")
    parser.add_argument("--heap", action="store_true", help="in longest, count the holes in glibc's heap too")
    batches = {
        "dsbatch": [4],
        "regrouping only": [],
        "fixed": [1, 2],
        "batch_rebalance": [4, 8],
        "expert": [],
        "chunking expert": [],
    }
    for kind, default in batches.items():
        flag = "--" + kind.replace(" ", "-").replace("_", "-")
        parser.add_argument(flag, dest=kind, type=int, nargs="*", default=default, metavar="BATCH")
    options = parser.parse_args()
    trl.trainer.utils._use_triton = lambda _: True  # Its head then scores only the labels, as on a GPU.
    if options.case == "longest":
        options.settling = 0
        for way in Way(1), Way(1, "dsbatch"):
            print(f"{way}: {longest(options, way)} tokens", flush=True)
        return
    count = (options.settling + options.rounds + 2) * options.global_batch
    lengths = np.random.default_rng(0).lognormal(math.log(64), 0.8 if options.case == "uneven" else 0, count)
    data = samples_of(lengths.round().clip(8, 512).astype(int), VOCABULARIES[options.head])
    ways = [Way(size, kind) for kind in batches for size in vars(options)[kind]]
    race(ways, partial(train, options, data), options.settling, options.rounds, ranks_of(options))


if __name__ == "__main__":
    main()
