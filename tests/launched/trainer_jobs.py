"""Jobs for Hugging Face's Trainer on tiny models. Each function makes a trainer from the common arguments."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

WORDS = 64
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def tokenizer():
    words = Tokenizer(models.WordLevel({f"w{number}": number for number in range(WORDS)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="w0", eos_token="w1", mask_token="w2"
    )


def texts(count=29, seed=0):
    """On two ranks at 3 × 2, an epoch of 29 ends in a short step."""
    draw = random.Random(seed)
    return [draw.choices(range(3, WORDS), k=int(5 * 8 ** draw.random())) for _ in range(count)]


def with_prompts(count=29):
    """The first third of each text has no labels."""
    return [
        {"input_ids": each, "labels": [-100] * (len(each) // 3) + each[len(each) // 3 :]}
        for each in texts(count)
    ]


def llama(kind=transformers.LlamaForCausalLM, **settings):
    config = transformers.LlamaConfig(
        vocab_size=WORDS, pad_token_id=0, eos_token_id=1, initializer_range=0.2, **SIZES | settings
    )
    torch.manual_seed(0)
    return kind(config)


def bert(kind, **settings):
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.2}
    torch.manual_seed(0)
    return kind(transformers.BertConfig(vocab_size=WORDS, **SIZES | still | settings))


def causal(arguments, kind=transformers.Trainer, model=llama, data=None, collator=None):
    arguments = transformers.TrainingArguments(**arguments)  # At ZeRO 3 these come before the model.
    collator = collator or transformers.DataCollatorForSeq2Seq(tokenizer())
    data = with_prompts() if data is None else data
    return kind(model(), arguments, collator, train_dataset=data, eval_dataset=with_prompts(4))


def lora(arguments):
    import peft

    settings = peft.LoraConfig(task_type="CAUSAL_LM", r=4, init_lora_weights=False)
    return causal(arguments, model=lambda: peft.get_peft_model(llama(), settings))


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)


def stream(arguments):
    """It ends inside a step."""
    settings = {"max_steps": 4, "accelerator_config": {"dispatch_batches": False}}
    return causal(arguments | settings, data=Stream(with_prompts(30)))


def dispatched_stream(arguments):
    collator = transformers.DataCollatorForSeq2Seq(tokenizer(), padding="max_length", max_length=40)
    return causal(arguments | {"max_steps": 4}, data=Stream(with_prompts(30)), collator=collator)


class TokenMeanTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        return model(**inputs).loss


class SampleMeanTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        losses = functional.cross_entropy(logits[:, :-1].mT, inputs["labels"][:, 1:], reduction="none")
        return losses.sum(1).mean() / 20


class ContrastiveTrainer(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
        scores = logits[:, 0] @ logits[:, 1].T / WORDS
        return functional.cross_entropy(scores, torch.arange(len(scores), device=scores.device))


class OwnBackwardTrainer(transformers.Trainer):
    """It goes around the accelerator, and then reads the gradient."""

    def training_step(self, model, inputs, num_items_in_batch=None):
        loss = self.compute_loss(model.train(), self._prepare_inputs(inputs))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        return loss.detach()


class EvaluatedNegatives(ContrastiveTrainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss = super().compute_loss(model, inputs)
        return (loss, model(**inputs)) if return_outputs else loss


def classifier(arguments):
    data = [{"input_ids": each, "label": each[0] % 3} for each in texts()]
    kind, collator = transformers.BertForSequenceClassification, transformers.DataCollatorWithPadding
    model = lambda: bert(kind, num_labels=3)  # noqa: E731
    return causal(arguments, model=model, data=data, collator=collator(tokenizer()))


def regression(arguments):
    data = [{"input_ids": each, "label": each[0] / WORDS} for each in texts()]
    model = lambda: bert(transformers.BertForSequenceClassification, num_labels=1)  # noqa: E731
    return causal(
        arguments, model=model, data=data, collator=transformers.DataCollatorWithPadding(tokenizer())
    )


def tagger(arguments):
    data = [
        {"input_ids": each, "labels": [word % 3 if word % 4 else -100 for word in each]} for each in texts()
    ]
    model = lambda: bert(transformers.BertForTokenClassification, num_labels=3)  # noqa: E731
    collator = transformers.DataCollatorForTokenClassification(tokenizer())
    return causal(arguments, model=model, data=data, collator=collator)


def t5(arguments):
    def model():
        sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2, "dropout_rate": 0}
        torch.manual_seed(0)
        config = transformers.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
        return transformers.T5ForConditionalGeneration(config)

    data = [{"input_ids": one, "labels": other} for one, other in zip(texts(), texts(seed=1), strict=True)]
    return causal(arguments, model=model, data=data)


def whisper(arguments):
    def model():
        sizes = {"d_model": 16, "num_mel_bins": 4, "max_source_positions": 4, "vocab_size": WORDS}
        for part in ("encoder", "decoder"):
            sizes |= {f"{part}_layers": 1, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 32}
        tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "decoder_start_token_id": 2}
        torch.manual_seed(0)
        return transformers.WhisperForConditionalGeneration(transformers.WhisperConfig(**sizes, **tokens))

    def collate(samples):
        labels = pad_sequence([torch.tensor(each["labels"]) for each in samples], True, -100)
        return {"input_features": torch.stack([each["sound"] for each in samples]), "labels": labels}

    sounds = torch.randn(29, 4, 8, generator=torch.Generator().manual_seed(0))
    data = [{"sound": sound, "labels": text} for sound, text in zip(sounds, texts(), strict=True)]
    return causal(arguments, model=model, data=data, collator=collate)


def masked(arguments, seed=None):
    """Its collator masks at random, with a generator of its own if there is a seed."""
    collator = transformers.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.4)
    collator.generator = seed and torch.Generator().manual_seed(seed)
    data = [{"input_ids": each} for each in texts()]
    return causal(arguments, model=lambda: bert(transformers.BertForMaskedLM), data=data, collator=collator)


def flattened(arguments):
    data = [{"input_ids": each} for each in texts()]
    model = lambda: llama(use_cache=False)  # noqa: E731
    return causal(arguments, model=model, data=data, collator=transformers.DataCollatorWithFlattening())


def calling_super(base):
    class Subclass(base):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs)

    return Subclass


def with_a_term(base):
    class Subclass(base):
        def compute_loss(self, model, inputs, **kwargs):
            logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
            return super().compute_loss(model, inputs, **kwargs) + 0.1 * logits.square().mean()

    return Subclass


def experts(**settings):
    sizes = SIZES | settings | {"num_key_value_heads": 2, "num_local_experts": 4, "initializer_range": 0.2}
    torch.manual_seed(0)
    return transformers.MixtralForCausalLM(
        transformers.MixtralConfig(vocab_size=WORDS, pad_token_id=0, **sizes)
    )


def words_of_two_digits(completions, **_):
    return [sum(len(word) > 2 and int(word[-1]) for word in text.split()) / 10 for text in completions]


@dataclass
class TrlJob:
    name: str
    subclass: Callable = lambda base: base
    layers: int = 1
    model: Callable = llama

    def __call__(self, arguments):
        import datasets

        package = import_module("trl.experimental.orpo" if self.name == "ORPO" else "trl")
        datasets.arrow_dataset.generate_fingerprint = lambda _: "none"  # It fails with pyarrow 27.
        datasets.disable_progress_bars()
        arguments = getattr(package, f"{self.name}Config")(**{"bf16": False} | arguments)
        prompts, good, bad = (
            [" ".join(f"w{n}" for n in each) for each in texts(seed=seed)] for seed in range(3)
        )
        columns = {"prompt": [f"{each} " for each in prompts], "chosen": good, "rejected": bad}
        if self.name == "SFT":
            columns = {"prompt": columns["prompt"], "completion": good}
            given = {"model": self.model(num_hidden_layers=self.layers)}
        elif self.name == "DPO":
            given = {"model": llama(), "ref_model": llama()}
        elif self.name == "KTO":
            labels = [len(text) % 3 > 0 for text in good]
            columns = {"prompt": columns["prompt"], "completion": good, "label": labels}
            given = {"model": llama(), "ref_model": llama()}
        elif self.name == "ORPO":
            given = {"model": llama()}
        elif self.name in ("GRPO", "RLOO"):
            columns = {"prompt": columns["prompt"]}
            given = {"model": llama(), "reward_funcs": words_of_two_digits}
        else:
            given = {"model": llama(transformers.LlamaForSequenceClassification, num_labels=1)}
        data = datasets.Dataset.from_dict(columns)
        splits = {"train_dataset": data, "eval_dataset": data.select(range(8))}
        kind = self.subclass(getattr(package, f"{self.name}Trainer"))
        return kind(**given, args=arguments, processing_class=tokenizer(), **splits)


def label_length(sample):
    return len(sample["labels"])
