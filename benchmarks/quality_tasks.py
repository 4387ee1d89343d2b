"""Three small tasks on which compression and DiLoCo are judged. All keep a constant learning rate."""

import re
import sysconfig
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from examples.language_model import Block, LanguageModel, load_windows


class Supervised(L.LightningModule):
    def __init__(self, net: nn.Module, optimizer: str) -> None:
        super().__init__()
        self.net, self.kind = net, optimizer

    def loss(self, inputs: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(self.net(inputs).flatten(0, -2), labels.flatten())

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return self.loss(*batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        if self.kind == "sgd":
            return torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)
        return torch.optim.AdamW(self.parameters(), 2e-3, fused=True)


@dataclass
class Task:
    model: Any
    train: TensorDataset
    held_out: TensorDataset
    batch_size: int
    steps: int

    @torch.no_grad()
    def held_out_loss(self, model: Any) -> float:
        return float(model.loss(*self.held_out.tensors))


def transformer() -> Task:
    """The room job's byte-level model, with 2 layers of width 64."""
    torch.manual_seed(0)
    train, held_out = load_windows()
    return Task(LanguageModel(layers=2, width=64), train, TensorDataset(held_out.tensors[0][:512]), 8, 400)


def cnn() -> Task:
    """BatchNorm and SGD with momentum, on scikit-learn's digits under heavy noise."""
    torch.manual_seed(0)
    digits = load_digits()
    images, labels = torch.tensor(digits.images / 16).float()[:, None], torch.tensor(digits.target)
    order = torch.randperm(len(images))

    def noisy(indices: torch.Tensor, copies: int) -> TensorDataset:
        indices = indices.repeat(copies)
        return TensorDataset(images[indices] + 0.5 * torch.randn(len(indices), 1, 8, 8), labels[indices])

    def layer(inputs: int, outputs: int) -> list[nn.Module]:
        return [nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    net = nn.Sequential(*layer(1, 32), *layer(32, 64), nn.Flatten(), nn.Linear(256, 10))
    return Task(Supervised(net, "sgd"), noisy(order[400:], 12), noisy(order[:400], 5), 8, 200)


def fine_tune() -> Task:
    """Words of Python source, 16,000 of them: trained on half of the files, then tuned on the other half.

    It predicts the next word among the commonest 255, so that the embedding is most of the model.
    """
    torch.manual_seed(0)
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=lambda file: file.name)
    halves = [
        re.findall(r"\w+|\S", "".join(file.read_text("utf-8") for file in files[half::2])) for half in (0, 1)
    ]
    ranks = {word: rank for rank, (word, _) in enumerate(Counter(halves[0] + halves[1]).most_common(15_999))}

    def windows(words: list[str]) -> TensorDataset:
        tokens = torch.tensor([ranks.get(word, 15_999) for word in words]).unfold(0, 17, 17)
        tokens = tokens[torch.randperm(len(tokens))]
        return TensorDataset(tokens[:, :-1], tokens[:, 1:].clamp(max=255))

    model = Supervised(nn.Sequential(nn.Embedding(16_000, 32), Block(32), nn.Linear(32, 256)), "adam")
    before, after = map(windows, halves)
    optimizer = model.configure_optimizers()
    for start in range(0, 200 * 16, 16):
        model.loss(*before[start : start + 16]).backward()
        optimizer.step()
        optimizer.zero_grad()
    return Task(model, TensorDataset(*after[1000:]), TensorDataset(*after[:1000]), 8, 200)


TASKS = {"Transformer": transformer, "CNN": cnn, "Fine-tune": fine_tune}
