"""A small byte-level transformer, and its data: lines of Python's reference, which need no download."""

from pydoc_data.topics import topics

import torch
from torch import nn

PADDING, LONGEST, WIDTH = 0, 96, 64


def lines() -> list[torch.Tensor]:
    found = (line.strip().encode()[:LONGEST] for text in topics.values() for line in text.splitlines())
    return [torch.tensor(list(line)) for line in found if len(line) > 20][:1000]


def pad(samples: list[torch.Tensor]) -> torch.Tensor:
    return nn.utils.rnn.pad_sequence(samples, batch_first=True, padding_value=PADDING)


def count_targets(tokens: torch.Tensor) -> int:
    return int((tokens[:, 1:] != PADDING).sum())


def next_byte_loss(model: nn.Module, tokens: torch.Tensor) -> torch.Tensor:
    logits = model(tokens[:, :-1])
    return nn.functional.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], ignore_index=PADDING)


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes, self.places = nn.Embedding(256, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True) for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, 256)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        hidden = self.bytes(tokens) + self.places(torch.arange(length, device=tokens.device))
        mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.head(hidden)
