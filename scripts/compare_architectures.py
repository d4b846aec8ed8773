"""Compare loaded and regrouped gradients for every text architecture of the installed transformers.

    python scripts/compare_architectures.py [--write] [MODEL_TYPE...]

Each architecture is built at a tiny size, with each head that it has. One padded batch stands for a loaded
batch. The same samples then run in other groups with less padding, weighted as dsbatch weights them. Run it
with --write after an upgrade of transformers: the architectures that differ then run as loaded.
"""

import argparse
import gc
import json
import multiprocessing
import os
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

from dsbatch.errors import one_line
from dsbatch.integrations.transformers.known_code import is_causal
from dsbatch.models.dropout import WithoutDropout
from dsbatch.monitor.batch_dependence import ARCHITECTURES_FILE
from dsbatch.monitor.loss.reading import LossReader

HEADS = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    "classifier": modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    "tagger": modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
}
LENGTHS = 9, 14, 23, 46
GROUPS = [0], [1, 2], [3]
TOLERANCE = 1e-4
"""Of the gradient's norm. Rounding in fp32 is usually a hundredth of that, and at most a fifth."""
PAD, END = 1, 2
TOKENS = {"pad_token_id": PAD, "eos_token_id": END, "bos_token_id": 0, "decoder_start_token_id": 0}
MOST_PARAMETERS = 40_000_000
SECONDS = 120
TINY = {
    1: "first_k_dense_replace n_group topk_group n_shared_experts num_shared_experts",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_decoder_layers
        num_encoder_layers num_experts_per_tok num_experts_per_token moe_topk top_k moe_k num_random_blocks
        depth mamba_n_groups n_groups encoder_sparse_step decoder_sparse_step""",
    4: """num_attention_heads num_heads n_head n_heads num_key_value_heads num_kv_heads block_size
        encoder_attention_heads decoder_attention_heads num_encoder_attention_heads
        num_decoder_attention_heads linear_num_key_heads linear_num_value_heads
        num_experts num_local_experts n_routed_experts moe_num_experts""",
    8: """sliding_window attention_chunk_size chunk_size mamba_chunk_size local_radius global_block_size
        window_size attention_window attention_window_size local_attention rotary_dim state_size mamba_d_state
        ssm_state_size qk_rope_head_dim qk_nope_head_dim index_topk mamba_n_heads mamba_num_heads
        expert_capacity""",
    16: """head_dim d_kv d_head kv_channels v_head_dim kv_lora_rank q_lora_rank linear_key_head_dim
        linear_value_head_dim hidden_size_per_layer_input attention_head_size mamba_d_head mamba_head_dim""",
    64: """hidden_size d_model n_embd embedding_size emb_dim dim embed_dim word_embed_proj_dim lru_width
        pooler_hidden_size attention_hidden_size embedding_dim input_embedding_size output_embedding_size""",
    96: """intermediate_size d_ff n_inner ffn_dim encoder_ffn_dim decoder_ffn_dim hidden_dim dff d_inner
        moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size ffn_hidden_size
        intermediate_size_mlp expert_ffn_hidden_size""",
    128: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size decoder_vocab_size mamba_d_ssm",
}
"""The value of each setting that makes a model small. Windows are shorter than the samples."""
SIZES = {name: size for size, names in TINY.items() for name in names.split()}
LATENT_ATTENTION = {"head_dim": 8, "qk_head_dim": 16}
REQUIRED = {"head_dim", "n_routed_experts", "n_shared_experts", "num_experts_per_tok", "num_key_value_heads"}
REQUIRED |= {"vocab_size"}
"""Some configs have no default for these."""
SPECIAL = {
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "funnel": {"block_sizes": [1, 1], "block_repeats": [1, 1]},
    "reformer": {
        "axial_pos_embds": False,
        "local_attn_chunk_length": 1,
        "lsh_attn_chunk_length": 1,
        "hash_seed": 0,
    },
    "luke": {"entity_vocab_size": 8},
    "esm": {"mask_token_id": 100},
    "perceiver": {
        "d_latents": 64,
        "num_latents": 8,
        "num_self_attends_per_block": 1,
        "max_position_embeddings": 46,
    },
    "xmod": {"default_language": "en_XX"},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "dbrx": {"attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0}},
}


class Case(NamedTuple):
    head: str
    model_type: str
    name: str


class Outcome(NamedTuple):
    verdict: str
    """One of "same", "differs" and "not built"."""
    detail: str = ""
    family: str = ""
    """The base class of the architecture's models, if the difference is not in this head alone."""


def cases(model_types: list[str]) -> Iterator[Case]:
    for head, names in HEADS.items():
        for model_type, name in names.items():
            if not model_types or model_type in model_types:
                yield Case(head, model_type, name if isinstance(name, str) else name[0])


def shrunk(settings: dict[str, Any], layers: int | None) -> dict[str, Any]:
    """A config's settings at a tiny size. A list with an entry for each layer keeps two of its kinds."""
    small: dict[str, Any] = {}
    count = settings.get("num_hidden_layers")
    sizes = SIZES | (LATENT_ATTENTION if settings.get("kv_lora_rank") else {})
    for name, value in settings.items():
        if isinstance(value, dict) and name.endswith(("_config", "encoder", "decoder")):
            small[name] = shrunk(value, layers)
        elif name in ("num_hidden_layers", "num_layers") and not layers:
            small[name] = value
        elif name in TOKENS:
            small[name] = TOKENS[name]
        elif name in sizes and value != 0 and (type(value) is int or name in REQUIRED):
            small[name] = sizes[name]
        elif layers and name == "per_layer_config":
            small[name] = None
        elif layers and isinstance(value, list) and len(value) == count:
            small[name] = [value[0], next((each for each in value if each != value[0]), value[0])]
        elif "drop" in name and isinstance(value, float):
            small[name] = 0.0
        else:
            small[name] = value
    return small


def built(case: Case, layers: int | None) -> Any:
    """With no `layers` the model keeps its depth, which other settings may refer to."""
    kind = getattr(transformers, case.name)
    config_class = transformers.CONFIG_MAPPING[case.model_type]
    settings = shrunk(config_class().to_dict(), layers) | SPECIAL.get(case.model_type, {})
    for name in ("id2label", "label2id", "transformers_version", "model_type"):
        settings.pop(name, None)
    settings |= {"num_labels": 3, "use_cache": False, "pad_token_id": PAD, "eos_token_id": END}
    if case.head == "causal" and "is_decoder" in settings:
        settings["is_decoder"] = True
    if case.head != "causal":
        settings["decoder_start_token_id"] = 0
    config = config_class.from_dict(settings)
    if case.head == "causal" and not isinstance(config, kind.config_class):
        config = config.get_text_config()
    with torch.device("meta"):
        if (count := sum(each.numel() for each in kind(config).parameters())) > MOST_PARAMETERS:
            raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = kind(config).float()
    with torch.no_grad():  # Weights that start at 0 would hide a path.
        for parameter in model.parameters():
            parameter.add_(0.03 * torch.randn_like(parameter))
    return model


def batch_of(head: str, samples: list[int], *, has_mask: bool) -> dict[str, torch.Tensor]:
    rows = [
        torch.randint(3, 100, (LENGTHS[each],), generator=torch.Generator().manual_seed(each))
        for each in samples
    ]
    rows = [torch.cat([row[:-1], torch.tensor([END])]) for row in rows]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=PAD)
    labels = (tokens % 3 if head == "tagger" else tokens).masked_fill(tokens == PAD, -100)
    batch = {"input_ids": tokens, "labels": torch.tensor(samples) % 3 if head == "classifier" else labels}
    return batch | {"attention_mask": (tokens != PAD).long()} if has_mask else batch


def gradient(
    model: Any, head: str, groups: list[list[int]], *, has_mask: bool
) -> tuple[torch.Tensor, str | None]:
    """The gradient of the mean loss over all the groups, and what keeps dsbatch from reading the loss."""
    model.zero_grad()
    reader, total, obstacle = LossReader("auto"), 0.0, None
    for group in groups:
        batch = batch_of(head, group, has_mask=has_mask)
        with WithoutDropout():
            loss = model(**batch).loss
        tail = reader.read(loss, batch, len(group))
        obstacle = obstacle or tail.kept.obstacle or tail.unknown_operation
        parts = tail.kept.full_reading(batch, len(group)).parts
        (loss * (divisor := parts[0].scales[0].divisor)).backward()
        total += divisor
    pieces = [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]
    return torch.cat([each.flatten() for each in pieces]) / total, obstacle


def compared(model: Any, head: str) -> Outcome:
    def loaded(*, has_mask: bool) -> torch.Tensor:
        return gradient(model, head, [list(range(len(LENGTHS)))], has_mask=has_mask)[0]

    def error(one: torch.Tensor, other: torch.Tensor) -> float:
        return float((one - other).norm() / one.norm())

    model.train()
    if error(loaded(has_mask=True), loaded(has_mask=True)) > 1e-6:  # It is random even without dropout.
        model.eval()
    errors, obstacle = [], None
    for has_mask in (True, False) if is_causal(model) else (True,):
        whole = loaded(has_mask=has_mask)
        if not whole.isfinite().all():
            raise ValueError("its gradient is not finite")
        regrouped, obstacle = gradient(model, head, list(GROUPS), has_mask=has_mask)
        errors.append(error(whole, regrouped))
    detail = f"{errors[0]:.1e}" + "".join(f", and {each:.1e} with no mask" for each in errors[1:])
    detail += f"; its loss is not read: {obstacle}" if obstacle else ""
    if all(each < TOLERANCE for each in errors):
        return Outcome("same", detail)
    bases = [
        kind.__name__ for kind in type(model).__mro__ if kind.__name__.lower().endswith("pretrainedmodel")
    ]
    is_in_body = head != "classifier" and errors[0] >= TOLERANCE and len(bases) > 1
    return Outcome("differs", detail, bases[0] if is_in_body else "")


def outcome_of(case: Case) -> Outcome:
    failure = ""
    for layers in (2, None):
        try:
            return compared(built(case, layers), case.head)
        except Exception as error:
            failure = failure or one_line(error)[:150]
    return Outcome("not built", failure)


def outcomes_of(listed: list[Case]) -> Iterator[Outcome]:
    """Each in a process of its own, as a model at a size that it was not made for may crash or hang."""

    def work(case: Case, pipe: Connection) -> None:
        pipe.send(outcome_of(case))

    def awaited(process: Any, pipe: Connection) -> Outcome:
        try:
            return pipe.recv() if pipe.poll(SECONDS) else Outcome("not built", "it takes too long")
        except EOFError:
            return Outcome("not built", "it crashes")
        finally:
            process.kill()
            process.join()

    running: deque[tuple[Any, Connection]] = deque()
    for case in listed:
        ours, theirs = multiprocessing.Pipe()
        process = multiprocessing.get_context("fork").Process(target=work, args=(case, theirs))
        process.start()
        theirs.close()
        running.append((process, ours))
        if len(running) >= min(8, os.cpu_count() or 1):
            yield awaited(*running.popleft())
    while running:
        yield awaited(*running.popleft())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="by default, all")
    parser.add_argument("--write", action="store_true", help=f"update {ARCHITECTURES_FILE.name}")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    outcome_of(
        Case("causal", "llama", "LlamaForCausalLM")
    )  # So that no process has to import the common code.
    gc.freeze()
    listed_cases = list({case.name: case for case in cases(arguments.model_types)}.values())
    outcomes = {}
    for case, outcome in zip(listed_cases, outcomes_of(listed_cases), strict=True):
        outcomes[case.name] = outcome
        print(f"{case.name}: {outcome.verdict} ({outcome.detail})", flush=True)
    print(
        ", ".join(
            f"{count} {name}" for name, count in Counter(each.verdict for each in outcomes.values()).items()
        )
    )
    if arguments.write:
        # An architecture stays listed when it is fixed, as users may have an older transformers.
        listed = set(json.loads(ARCHITECTURES_FILE.read_text())["differ"])
        listed |= {
            outcome.family or name for name, outcome in outcomes.items() if outcome.verdict == "differs"
        }
        content = {"transformers": transformers.__version__, "differ": sorted(listed)}
        ARCHITECTURES_FILE.write_text(json.dumps(content, indent=1) + "\n")


if __name__ == "__main__":
    main()
