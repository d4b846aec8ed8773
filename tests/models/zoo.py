"""Models that are awkward to cut, as their authors would write them."""

import math

import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils.data import TensorDataset

WORDS = 13


class UNet(nn.Module):
    def __init__(self):
        super().__init__()

        def block(given, made):
            return nn.Sequential(
                nn.Conv2d(given, made, 3, padding=1), nn.GroupNorm(2, made), nn.ReLU(inplace=True)
            )

        self.down = nn.ModuleList([block(3, 4), block(4, 8), block(8, 16)])
        self.up = nn.ModuleList([block(24, 8), block(12, 4)])
        self.head = nn.Conv2d(4, 2, 1)

    def forward(self, image):
        skips = []
        for block in self.down[:-1]:
            skips.append(block(image))
            image = functional.max_pool2d(skips[-1], 2)
        image = self.down[-1](image)
        for block in self.up:
            skip = skips.pop()
            image = block(torch.cat([functional.interpolate(image, size=skip.shape[2:]), skip], 1))
        return self.head(image)


class Masked(nn.Module):
    """Boolean, integer and float masks and sizes cross every cut. The embedding is the head too."""

    def __init__(self, frozen=False):
        super().__init__()
        self.embedding = nn.Embedding(WORDS, 8)
        self.blocks = nn.ModuleList(nn.Linear(8, 8) for _ in range(4))
        self.head = nn.Linear(8, WORDS)
        self.unused = nn.Linear(2, 2)
        self.register_buffer("scale", torch.tensor(0.5))
        if frozen:
            nn.ModuleList([self.embedding, self.blocks[0]]).requires_grad_(False)
        else:
            self.head.weight = self.embedding.weight

    def forward(self, tokens, weights):
        batch, length = tokens.shape
        is_padding, ranks = tokens == 0, (tokens * 1_000_003).int()
        hidden = first = self.embedding(tokens)
        for block in self.blocks:
            hidden = block(hidden).masked_fill(is_padding[..., None], 0) * weights.unsqueeze(-1)
            hidden += (ranks % 3).unsqueeze(-1).to(hidden.dtype) / math.sqrt(hidden.size(-1))
            hidden = hidden.tanh()
        hidden = (hidden + first * self.scale).view(batch * length, -1)
        return self.head(hidden).view(len(tokens), length, -1).transpose(1, 2)


def frozen():
    return Masked(frozen=True)


def masked_data():
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(WORDS, (100, 6), generator=generator)
    return [((row[:-1], torch.rand(5, generator=generator)), row[1:]) for row in tokens], None


def gpt2():
    import transformers  # Slow, and most launches do without.

    sizes = {"vocab_size": WORDS, "n_positions": 16, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def tokens():
    rows = torch.randint(WORDS, (100, 7), generator=torch.Generator().manual_seed(0))
    return TensorDataset(rows[:, :-1], rows[:, 1:]), None


def next_token(logits, targets):
    return functional.cross_entropy(logits.transpose(1, 2), targets)


class _Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, value):
        return value.clone()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


class Wayward(nn.Module):
    """Writes through a view, reuses a BatchNorm, and trains by other steps than it evaluates."""

    def __init__(self):
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(6, 6) for _ in range(7))
        self.norm, self.resting = nn.BatchNorm1d(6), nn.BatchNorm1d(6)
        self.matrix = nn.Parameter(torch.randn(6, 6))
        self.offset = torch.arange(6.0)

    def train(self, mode=True):
        super().train(mode)
        self.resting.eval()
        return self

    def forward(self, value):
        base = self.maps[0](value)
        half = base[:, :3]
        value = self.maps[1](base.clone())
        half.mul_(2)
        value = self.norm(self.maps[2](value + base))
        value = self.norm(self.maps[3](value)).relu_()
        if self.training:
            value = functional.dropout(value, 0.5) + self.maps[4](value)
        with torch.no_grad():
            mean = value.mean(1, keepdim=True)
        filled = value.new_zeros(value.size(0), 6)
        filled[:, 1:] = _Doubled.apply(self.maps[5](value))[:, 1:]
        value = self.resting(filled @ self.matrix.T) - mean + self.offset
        return {
            "scores": self.maps[6](value) / len(value),
            "rows": torch.stack([row.sum() for row in value.T]),
        }


class Gate(nn.Module):
    def forward(self, value):
        if value.sum() > 0:
            return value
        return -value


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.gate, self.last = nn.Linear(6, 6), Gate(), nn.Linear(6, 6)

    def forward(self, value):
        return self.last(self.gate(self.first(value)))


class _Faulty(nn.Module):
    """Is right in plain PyTorch, and wrong on a launched rank."""

    def __init__(self, fault):
        super().__init__()
        self.fault, self.calls = fault if distributed.is_initialized() else None, 0

    def forward(self, value):
        self.calls += value.requires_grad
        if self.fault == "dropped" and value.requires_grad and self.calls % 4 == 0:
            return value.detach() + 0 * value
        return _Doubled.apply(value) if self.fault == "scale" else value


def _planted(fault):
    model = nn.Sequential(
        nn.Embedding(WORDS, 8), nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, WORDS), _Faulty(fault)
    )
    if fault == "untied" and distributed.is_initialized():
        model[3].weight = nn.Parameter(model[0].weight.detach().clone())
    else:
        model[3].weight = model[0].weight
    return model


def wrong_scale():
    return _planted("scale")


def dropped_micro_batch():
    return _planted("dropped")


def untied():
    return _planted("untied")


def rounded_by_tf32(output, target):
    """A loss that differs between a rank and plain PyTorch for as long as TF32 is on, as it is by default."""
    error = 0.1 if distributed.is_initialized() else -0.1
    return nn.functional.cross_entropy(output, target) * (1 + error * torch.backends.cudnn.allow_tf32)
