"""The values of `loss_kind`, and what dsbatch says when it does not regroup."""

from typing import Any

from dsbatch.errors import SettingError, did_you_mean

DECLARED_KINDS = "sample_mean", "token_mean", "sum"
LOSS_KINDS = "auto", *DECLARED_KINDS, "approximate", "as_loaded"

DECLARE = (
    'If each sample\'s loss is its own, say how they are combined with loss_kind "sample_mean", '
    '"token_mean" or "sum". With loss_kind "approximate", dsbatch regroups whatever the loss.'
)
APPROXIMATE = 'With loss_kind "approximate", dsbatch regroups all the same, and the gradient then differs.'
SAME_PATH = (
    "ZeRO stage 0 allows that. Otherwise run every module in every batch, with a factor of 0 where it is not "
    'needed, or set loss_kind "as_loaded" so that dsbatch does not try.'
)
ANY_SIZE = (
    'Let that code take any number of samples, or set loss_kind "as_loaded" so that dsbatch does not try.'
)
ASKED_FOR = 'loss_kind is "as_loaded". With "auto", dsbatch regroups wherever that keeps the gradient.'


NO_LABELS = 'loss_kind "token_mean" counts the labels that are not -100, and the batches have no labels'
OTHER_FORMS = "the loss's terms, its number of classes or its class weights differ from batch to batch"
OTHER_SCALES = (
    "the loss is scaled by a number that changes, and is no count of the batch's samples or targets"
)
OTHER_VALUES = (
    "the loss of a batch is neither the sum nor a mean of its samples' own losses, as with in-batch "
    "negatives or padding that is not masked"
)


def way_out(kind: str) -> str:
    """For a loss that dsbatch does not regroup under that `loss_kind`."""
    return f'That contradicts loss_kind "{kind}". {APPROXIMATE}' if kind in DECLARED_KINDS else DECLARE


def check_loss_kind(kind: Any) -> None:
    if kind not in LOSS_KINDS:
        raise SettingError(f'There is no loss_kind "{kind}". {did_you_mean(str(kind), LOSS_KINDS)}')
