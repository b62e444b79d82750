"""The models that job.steps() and its peers train, with their data and optimizers."""

import os
import time
from pathlib import Path
from typing import NamedTuple

import torch
from torch import nn

from bench.mlp import FASHION_MNIST, IMAGES, LABELS
from bench.peers.ddp_mlp import read_idx

VOCABULARY, WIDTH, LAYERS, TOKENS = 2816, 512, 8, 64


class Perceptron(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        scores: torch.Tensor = super().forward(images / 255)
        return scores


class Transformer(nn.Module):
    """A causal language model of 28.1 million parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Parameter(torch.zeros(TOKENS, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, dropout=0, batch_first=True, norm_first=True)
            for _ in range(LAYERS)
        )
        self.head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, VOCABULARY))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden, mask = (
            self.words(tokens) + self.places,
            nn.Transformer.generate_square_subsequent_mask(TOKENS),
        )
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=True)
        scores: torch.Tensor = self.head(hidden)
        return scores.flatten(0, 1)


class Workload(NamedTuple):
    net: nn.Module
    optimizer: torch.optim.Optimizer
    inputs: torch.Tensor
    labels: torch.Tensor
    batch_size: int


def make(name: str) -> Workload:
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    net: nn.Module
    if name == "mlp":
        net, batch_size, lr = Perceptron(), 128, 1e-3
        inputs = read_idx(FASHION_MNIST / IMAGES, 16).view(-1, 784)
        labels = read_idx(FASHION_MNIST / LABELS, 8).long()
    else:
        net, batch_size, lr = Transformer(), 8, 1e-4
        text = torch.multinomial(1 / torch.arange(1.0, VOCABULARY + 1), 4096 * (TOKENS + 1), replacement=True)
        inputs, labels = text.view(-1, TOKENS + 1)[:, :-1], text.view(-1, TOKENS + 1)[:, 1:]
    return Workload(net, torch.optim.Adam(net.parameters(), lr=lr, fused=True), inputs, labels, batch_size)


def loss_of(net: nn.Module, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    return nn.functional.cross_entropy(net(inputs), labels.flatten())


class Trace:
    """A file with a line for each step that a process has run, which bench/subjects/updates.py reads."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a", buffering=1)

    def add(self, step: int, begun: float, loss: float) -> None:
        self._file.write(f"{os.getpid()} {step} {begun} {time.monotonic()} {loss}\n")
