"""The flash attention kernel for variable lengths, which a CPU build of PyTorch declares but lacks."""

from itertools import pairwise

import torch

calls = 0


def register(undo):
    library = torch.library.Library("aten", "IMPL")
    undo.callback(library._destroy)
    library.impl("_flash_attention_forward", _forward, "CPU")
    library.impl("_flash_attention_backward", _backward, "CPU")


def _forward(
    query, key, value, query_bounds, key_bounds, most_queries, most_keys, dropout, is_causal, _, **options
):
    global calls
    if query.dtype not in (torch.float16, torch.bfloat16):
        raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    if query.shape[-1] % 8 or query.shape[-1] > 256:
        raise RuntimeError("head_size must be a multiple of 8, and at most 256")
    assert query_bounds.dtype == key_bounds.dtype == torch.int32
    assert query_bounds.equal(key_bounds) and query_bounds[-1] == len(query)
    assert query_bounds.diff().max() <= min(most_queries, most_keys)
    assert is_causal and not dropout and options.keys() <= {"scale"}
    calls += 1
    output, log_sums = [], []
    for queries, keys, values in _by_sample(query_bounds, query, key, value):
        scores = _scores(queries, keys, options.get("scale"))
        output.append(scores.softmax(-1) @ values)
        log_sums.append(scores.logsumexp(-1))
    random_state = torch.zeros(2, dtype=torch.uint64)
    return _joined(output, query), torch.cat(log_sums, 1), random_state, torch.empty(()), query.new_empty(0)


def _backward(gradient, query, key, value, output, log_sums, bounds, *_, scale=None):
    factor = scale or query.shape[-1] ** -0.5
    gradients = []
    for queries, keys, values, slopes in _by_sample(bounds, query, key, value, gradient):
        weights = _scores(queries, keys, scale).softmax(-1)
        of_weights = slopes @ values.mT
        of_scores = factor * weights * (of_weights - (of_weights * weights).sum(-1, keepdim=True))
        gradients.append((of_scores @ keys, of_scores.mT @ queries, weights.mT @ slopes))
    return tuple(map(_joined, zip(*gradients, strict=True), (query, key, value)))


def _by_sample(bounds, query, *others):
    """In fp32, by head and token. A key's or a value's head is repeated for its group of query heads."""
    states = [state.repeat_interleave(query.shape[1] // state.shape[1], 1) for state in (query, *others)]
    for start, end in pairwise(bounds.tolist()):
        yield [state[start:end].transpose(0, 1).float() for state in states]


def _scores(queries, keys, scale):
    scores = queries @ keys.mT * (scale or queries.shape[-1] ** -0.5)
    return scores + torch.full_like(scores, -torch.inf).triu(1)


def _joined(samples, like):
    """The inverse of `_by_sample`, which sums each group of heads."""
    by_token = torch.cat(samples, 1).transpose(0, 1)
    return by_token.unflatten(1, (like.shape[1], -1)).sum(2).to(like.dtype).contiguous()
