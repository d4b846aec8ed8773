"""What is known of a Trainer's batches, model and code before any step, with no ranks."""

import json
import sys
import types
from contextlib import ExitStack

import pytest
import torch
import transformers

from dsbatch.integrations.transformers.digests import NO_DIGEST, digests_of
from dsbatch.integrations.transformers.known_code import KnownLosses
from dsbatch.integrations.transformers.per_call_code import (
    call_counter,
    has_work_around_the_step,
    works_between_substeps,
)
from dsbatch.monitor.batch_dependence import ARCHITECTURES_FILE, RopeLimit, has_packed_rows, model_obstacle
from dsbatch.monitor.loss.graph import terms_of
from scripts import compare_architectures as architectures
from tests.launched.awkward_jobs import Decaying, Delegating, pad
from tests.launched.trainer_jobs import llama, tokenizer

SAMPLES = [{"input_ids": list(range(3, end)), "labels": list(range(3, end))} for end in (6, 9, 14)]


def without_mask(samples):
    return {key: value for key, value in pad(samples).items() if key != "attention_mask"}


@pytest.mark.parametrize(
    ("collate", "is_causal", "is_same"),
    [
        (pad, False, True),
        (transformers.DataCollatorForSeq2Seq(tokenizer(), pad_to_multiple_of=8), False, True),
        (transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True), True, True),
        (without_mask, True, True),
        (without_mask, False, False),
        (lambda samples: pad(samples, "left"), True, False),
        (lambda samples: pad(samples[::-1]), True, False),
        (
            lambda samples: pad(samples) | {"longest": max(len(each["labels"]) for each in samples)},
            True,
            False,
        ),
        (
            lambda samples: pad(samples) | {"weights": torch.full((len(samples),), 1 / len(samples))},
            True,
            False,
        ),
    ],
)
def test_a_sample_has_one_digest_if_only_harmless_padding_depends_on_its_batch(collate, is_causal, is_same):
    together = digests_of(collate(SAMPLES), SAMPLES, is_causal)
    alone = [digests_of(collate([each]), [each], is_causal)[0] for each in SAMPLES]
    assert NO_DIGEST not in together and len(set(together)) == 3 and (together == alone) == is_same


@pytest.mark.parametrize("key", ["pixel_values", "photo"])
def test_an_image_that_is_padded_to_its_batch_changes_the_digest(key):
    def collate(samples):
        images = torch.nn.utils.rnn.pad_sequence([each[key] for each in samples], batch_first=True)
        return pad([{name: each[name] for name in SAMPLES[0]} for each in samples]) | {"pixel_values": images}

    def first_digest(*sizes):
        samples = [each | {key: torch.ones(size, 3)} for each, size in zip(SAMPLES, sizes, strict=False)]
        return digests_of(collate(samples), samples, True)[0]

    assert first_digest(2) == first_digest(2, 2) != first_digest(2, 5)


def test_packed_rows_are_told_from_padded_ones():
    positions = torch.tensor([[0, 1, 2, 0, 1]])
    assert has_packed_rows({"position_ids": positions})
    assert not has_packed_rows({"position_ids": positions, "attention_mask": torch.tensor([[1, 1, 1, 0, 0]])})


def test_dynamic_rope_matters_only_from_its_original_length_on():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    limit = RopeLimit(llama(max_position_embeddings=8, rope_parameters=rope))
    assert limit.obstacle(pad(SAMPLES[:2])) is None and '"dynamic"' in limit.obstacle(pad(SAMPLES))
    assert RopeLimit(llama(max_position_embeddings=8)).obstacle(pad(SAMPLES)) is None


@pytest.mark.parametrize(("model_type", "differs"), [("bert", False), ("convbert", True), ("fnet", True)])
def test_an_architecture_runs_as_loaded_if_its_gradient_differs(model_type, differs):
    for case in architectures.cases([model_type]):
        model = architectures.built(case, 2)
        assert architectures.compared(model, case.head).verdict == ("differs" if differs else "same")
        assert bool(model_obstacle(model)) == differs


def test_the_listed_architectures_exist():
    listed = json.loads(ARCHITECTURES_FILE.read_text())["differ"]
    assert listed and [name for name in listed if not hasattr(transformers, name)] == []


class Recording(transformers.Trainer):
    def training_step(self, model, inputs, *args):
        self.sizes.append(len(inputs["labels"]))
        loss = super().training_step(model, inputs, *args)
        return loss


class InAContext(transformers.Trainer):
    def training_step(self, *args):
        with self.pruning_afterwards():
            return super().training_step(*args)


class Averaging(transformers.Trainer):
    def training_step(self, *args):
        self.update_the_teacher()
        return super().training_step(*args)


class Twice(transformers.Trainer):
    def training_step(self, *args):
        super().training_step(*args)
        return super().training_step(*args)


class OverDecaying(Decaying):
    def training_step(self, *args):
        return super().training_step(*args)


@pytest.mark.parametrize(
    ("kind", "has_code"),
    [
        (transformers.Trainer, False),
        (Delegating, False),
        (Recording, False),
        (InAContext, True),
        (Averaging, True),
        (Decaying, True),
        (Twice, True),
        (OverDecaying, True),
    ],
)
def test_work_that_runs_once_for_each_micro_batch_is_found(kind, has_code):
    trainer = object.__new__(kind)
    assert has_work_around_the_step(trainer.training_step, trainer) == has_code


class Counting(transformers.Trainer):
    def training_step(self, *args):
        self.calls += 1
        return super().training_step(*args)


class Scheduled(Counting):
    def compute_loss(self, *args):
        return super().compute_loss(*args) / self.temperature()

    def temperature(self):
        return 1 if self.calls < 6 else 2


class WarmingUp(torch.nn.Module):
    def forward(self, states):
        self.passes = getattr(self, "passes", 0) + 1
        return states * min(1, self.passes / 10)


@pytest.mark.parametrize(
    ("kind", "module", "name"),
    [
        (Counting, torch.nn.Identity, None),
        (Scheduled, torch.nn.Identity, "calls"),
        (transformers.Trainer, WarmingUp, "passes"),
    ],
)
def test_a_counter_of_calls_matters_if_a_pass_reads_it(kind, module, name):
    trainer = object.__new__(kind)
    trainer.compute_loss_func = None
    assert call_counter(trainer, torch.nn.Sequential(module())) == name


class CountingSubsteps(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, **kwargs):
        self.count += 1
        if self.is_aborted:
            control.should_training_stop = True


class SwitchingTheModel(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, model=None, **kwargs):
        model.is_first_pass = False


class ClippingSubsteps(transformers.TrainerCallback):
    def on_substep_end(self, args, state, control, model=None, **kwargs):
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)


@pytest.mark.parametrize(
    ("kind", "works"),
    [
        (transformers.ProgressCallback, False),
        (CountingSubsteps, False),
        (SwitchingTheModel, True),
        (ClippingSubsteps, True),
    ],
)
def test_a_callback_that_works_between_substeps_is_found(kind, works):
    trainer = types.SimpleNamespace(callback_handler=types.SimpleNamespace(callbacks=[kind()]))
    assert works_between_substeps(trainer) == works


class FusedLoss(torch.autograd.Function):
    """It has the first arguments of Liger's, whose kernels need a GPU."""

    @staticmethod
    def forward(ctx, _input, weight, target, bias=None, ce_weight=None, ignore_index=-100, reduction="mean"):
        return _input.sum(), None


@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ((), "token_mean"),
        ((None, None, -100, "sum"), "sum"),
        ((None, torch.ones(2)), "unknown"),
        ((None, None, 0), "unknown"),
    ],
)
def test_ligers_loss_is_known_by_its_arguments(monkeypatch, settings, kind):
    module = types.SimpleNamespace(LigerFusedLinearCrossEntropyFunction=FusedLoss)
    monkeypatch.setitem(sys.modules, "liger_kernel.ops.fused_linear_cross_entropy", module)
    with ExitStack() as undo:
        KnownLosses(types.SimpleNamespace(label_smoother=None)).install(undo)
        loss, _ = FusedLoss.apply(torch.ones(2, requires_grad=True), None, None, *settings)
    assert [term.source for term in terms_of(loss / 2)] == [kind]
    assert "apply" not in vars(FusedLoss)
