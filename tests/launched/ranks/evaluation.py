"""The cases of test_evaluation.py: each is evaluated unmodified, and with little memory on one rank."""

import sys
from functools import partial
from pathlib import Path

import torch
import transformers
from torch.nn import functional

import dsbatch
from dsbatch.integrations.deepspeed.accelerator import world
from dsbatch.units import MIB
from tests.launched import media_jobs
from tests.launched import trainer_jobs as jobs
from tests.launched.ranks import trainer_runs

made = partial(trainer_runs.made, Path(sys.argv[-1]))
IS_LAST_RANK = torch.distributed.get_rank() == torch.distributed.get_world_size() - 1
ARGUMENTS = {"per_device_eval_batch_size": 5, "max_steps": 2, "eval_strategy": "steps", "eval_steps": 1}


def with_little_memory(trainer, most_rows):
    """The last rank runs out of memory inside any larger call of a model in evaluation."""

    def check(module, _, output):
        if IS_LAST_RANK and not module.training and not torch.is_grad_enabled() and len(output) > most_rows:
            raise torch.OutOfMemoryError("out of memory")

    for model in filter(None, (trainer.model, getattr(trainer, "ref_model", None))):
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding) and module.num_embeddings >= jobs.WORDS:
                module.register_forward_hook(check)
    return trainer


def evaluated(trainer):
    if isinstance(trainer.eval_dataset, list):
        trainer.eval_dataset = trainer.train_dataset[:23]
    trainer.train()
    logs = trainer.state.log_history[:-1]
    return {"weights": trainer_runs.weights_of(trainer.model), "logs": logs} | predicted(trainer)


def predicted(trainer, **generation):
    result = trainer.predict(trainer.eval_dataset, **generation)
    return {"predictions": (result.predictions, result.label_ids), "metrics": result.metrics}


def compared(job, stage, arguments, most_rows=2, run=evaluated):
    plain = run(made(job, stage, "plain", ARGUMENTS | arguments))
    trainer = with_little_memory(made(job, stage, "monitored", ARGUMENTS | arguments), most_rows)
    monitor = dsbatch.attach_trainer(trainer)
    ours = run(trainer)
    return ours | {"replays": max(world().gather([monitor.summary()["evaluation_replays"]])[0])}, plain


def with_accuracy(arguments):
    trainer = jobs.causal(arguments)
    trainer.preprocess_logits_for_metrics = lambda logits, _: logits.argmax(-1)
    trainer.compute_metrics = lambda given: {"accuracy": (given.predictions == given.label_ids).mean()}
    return trainer


class WeightedModel(transformers.BertForSequenceClassification):
    """Its loss has class weights, and is no linear function of its two means."""

    def forward(self, input_ids, attention_mask, labels):
        logits = super().forward(input_ids, attention_mask).logits
        weights = torch.tensor([1.0, 2.0, 10.0], device=logits.device)
        size = functional.mse_loss(logits, torch.zeros_like(logits))
        return {
            "loss": self.combined(functional.cross_entropy(logits, labels, weights), size, logits),
            "logits": logits,
        }

    def combined(self, entropy, size, logits):
        return entropy * size.sqrt()


class SpreadModel(WeightedModel):
    def combined(self, entropy, size, logits):
        return entropy + logits.var(0, correction=0).sum()


class CountingModel(WeightedModel):
    def combined(self, entropy, size, logits):
        return entropy / len(logits)


def classifier(kind, arguments):
    data = [{"input_ids": text, "label": text[0] % 3} for text in jobs.texts()]
    collator = transformers.DataCollatorWithPadding(jobs.tokenizer())
    return jobs.causal(arguments, model=lambda: jobs.bert(kind, num_labels=3), data=data, collator=collator)


def generating(arguments):
    """Its sequences end at different lengths, and the Trainer pads them no further."""
    arguments = transformers.Seq2SeqTrainingArguments(**arguments, predict_with_generate=True)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=jobs.WORDS, decoder_start_token_id=0, **sizes)
    model = transformers.T5ForConditionalGeneration(config)
    model.generation_config.update(eos_token_id=list(range(1, 20)), max_length=8, no_repeat_ngram_size=1)
    pairs = zip(jobs.texts(), jobs.texts(seed=1), strict=True)
    data = [{"input_ids": one, "labels": other} for one, other in pairs]
    collator = transformers.DataCollatorForSeq2Seq(jobs.tokenizer())
    return transformers.Seq2SeqTrainer(
        model, arguments, collator, data, data, processing_class=jobs.tokenizer()
    )


def refusal(kind, most_rows=2):
    trainer = with_little_memory(made(partial(classifier, kind), None, "refused", ARGUMENTS), most_rows)
    dsbatch.attach_trainer(trainer)
    try:
        trainer.predict(trainer.train_dataset[:10])
    except torch.OutOfMemoryError as error:
        return str(error)


def tokens_of_the_row(row, _):
    return [20 + row, 30 + row]


def favouring_the_row(_, scores):
    return scores + 100 * torch.eye(*scores.shape, device=scores.device)


def own_processor():
    trainer = with_little_memory(made(generating, None, "refused", ARGUMENTS), 2)
    dsbatch.attach_trainer(trainer)
    try:
        predicted(trainer, logits_processor=transformers.LogitsProcessorList([favouring_the_row]))
    except torch.OutOfMemoryError as error:
        return str(error)


def on_a_full_gpu(stage, has_metrics):
    """A sample's logits take 32 MiB, and its loss three times that. The GPU has 420 MiB left."""

    def job(arguments):
        config = transformers.LlamaConfig(vocab_size=2**16, **jobs.SIZES)
        data = [dict.fromkeys(("input_ids", "labels"), (text * 128)[:128]) for text in jobs.texts(16)]
        torch.manual_seed(0)
        trainer = jobs.causal(arguments, model=lambda: transformers.LlamaForCausalLM(config), data=data)
        if has_metrics:
            trainer.preprocess_logits_for_metrics = lambda logits, _: logits[..., ::4].clone()
            trainer.compute_metrics = lambda given: {"mean": given.predictions.mean()}
        return trainer

    arguments = {"per_device_eval_batch_size": 4 if has_metrics else 16}
    plain = made(job, stage, "plain", arguments)
    expected = plain.evaluate(plain.train_dataset)
    trainer = made(job, stage, "monitored", arguments)
    torch.cuda.empty_cache()
    taken = torch.empty(torch.cuda.mem_get_info()[0] - 420 * MIB, dtype=torch.uint8, device="cuda")
    monitor = dsbatch.attach_trainer(trainer, memory_budget="98%")
    found = trainer.evaluate(trainer.train_dataset)
    del taken
    return {"metrics": found, "summary": monitor.summary()}, {"metrics": expected}


CASES = {
    **{f"ZeRO {stage}": partial(compared, with_accuracy, stage, {}) for stage in (0, 2, 3)},
    "DDP": partial(compared, jobs.causal, None, {}, most_rows=1),
    "only prediction": partial(compared, with_accuracy, 3, {}, run=predicted),
    "own model": partial(compared, partial(classifier, WeightedModel), 1, {}),
    "negatives": partial(compared, partial(jobs.causal, kind=jobs.EvaluatedNegatives), 2, {}),
    "greedy": partial(compared, generating, 3, {"max_steps": 1}),
    "beams": partial(compared, generating, None, {"generation_num_beams": 2, "max_steps": 1}),
    "constrained": partial(
        compared, generating, None, {}, run=partial(predicted, prefix_allowed_tokens_fn=tokens_of_the_row)
    ),
    "SFT": partial(compared, jobs.TrlJob("SFT"), 2, {}),
    "DPO": partial(compared, jobs.TrlJob("DPO"), 3, {}),
    "LLaVA": partial(compared, media_jobs.llava, 2, {"max_steps": 1}, most_rows=1),
    "Qwen2-VL": partial(compared, media_jobs.qwen2_vl, None, {"max_steps": 1}),
    "spread": partial(refusal, SpreadModel),
    "counting": partial(refusal, CountingModel),
    "own processor": own_processor,
    "unproven": partial(refusal, CountingModel, most_rows=1),
    "logits": partial(on_a_full_gpu, None, False),
    "piles": partial(on_a_full_gpu, 3, True),
}
