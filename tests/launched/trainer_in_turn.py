"""Ranks that run Hugging Face's Trainer on a tiny model, once for each list of flags."""

import json
import sys
from pathlib import Path

from dsbatch.train.joining import joined

folder = Path(sys.argv[-1])

with joined():
    import deepspeed
    import torch
    import transformers
    from accelerate.state import AcceleratorState, GradientState
    from deepspeed.accelerator import get_accelerator

    def tiny_model():
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=32, **sizes))

    def sizes_of(engine):
        return [
            engine.train_batch_size(),
            engine.train_micro_batch_size_per_gpu(),
            engine.gradient_accumulation_steps(),
        ]

    def train(flags):
        AcceleratorState._reset_state(True)
        GradientState._reset_state()
        common = [
            "--output_dir",
            str(folder),
            "--max_steps",
            "2",
            "--save_strategy",
            "no",
            "--report_to",
            "none",
        ]
        common += ["--use_cpu", str(get_accelerator().device_name() == "cpu")]
        [arguments] = transformers.HfArgumentParser(
            transformers.TrainingArguments
        ).parse_args_into_dataclasses(common + flags)
        model, seen = tiny_model(), []
        model.lm_head.register_forward_hook(lambda _, inputs, __: seen.append(len(inputs[0])))
        data = [{"input_ids": tokens, "labels": tokens} for tokens in torch.randint(32, (256, 4))]
        trainer = transformers.Trainer(model=model, args=arguments, train_dataset=data)
        try:
            trainer.train()
        except ValueError as error:
            return {"error": str(error)}
        return {"sizes": sizes_of(trainer.model_wrapped), "samples_on_this_rank": sum(seen)}

    results = {name: train(flags) for name, flags in json.loads((folder / "orders.json").read_text()).items()}
    autotp = {"train_micro_batch_size_per_gpu": 4, "tensor_parallel": {"autotp_size": 2}}
    results["autotp"] = {
        "config": autotp,
        "sizes": sizes_of(deepspeed.initialize(model=tiny_model(), config=autotp)[0]),
    }
    if torch.distributed.get_rank() == 0:
        (folder / "results.json").write_text(json.dumps(results))
