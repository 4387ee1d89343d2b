"""Train a byte-level transformer on Python's standard library. Run it on each machine, with the same code:

    MACFLEET_CODE=7-amber-fox-river MACFLEET_NODES=3 python examples/language_model.py

The text is the running interpreter's own source, so use one version of Python on all machines.
"""

import argparse
import hashlib
import sysconfig
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY = 256
HEAD_WIDTH = 32
CORPUS_BYTES = 4_000_000
HELD_OUT_BYTES = 32_768


def load_windows(context: int = 32) -> tuple[TensorDataset, TensorDataset]:
    """Training and held-out windows of `context` bytes and the one after. No byte is in two windows."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"), key=lambda file: file.name)
    text = b"".join(file.read_bytes() for file in files).replace(b"\r\n", b"\n")[:CORPUS_BYTES]
    windows = torch.frombuffer(bytearray(text), dtype=torch.uint8).unfold(0, context + 1, context + 1)
    windows = windows[torch.randperm(len(windows), generator=torch.Generator().manual_seed(0))]
    held_out = HELD_OUT_BYTES // context
    return TensorDataset(windows[held_out:]), TensorDataset(windows[:held_out])


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.query_key_value = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.projection = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        query, key, value = (
            self.query_key_value(hidden).unflatten(2, (3, -1, HEAD_WIDTH)).permute(2, 0, 3, 1, 4)
        )
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        hidden = hidden + self.projection(attended.transpose(1, 2).flatten(2))
        return hidden + self.feed_forward(hidden)


class LanguageModel(L.LightningModule):
    """1.9M parameters at the default size."""

    def __init__(
        self, layers: int = 4, width: int = 192, context: int = 32, learning_rate: float = 1e-3
    ) -> None:
        super().__init__()
        if width % HEAD_WIDTH:
            raise ValueError(f"The width must be a multiple of {HEAD_WIDTH}, and {width} is not.")
        self.learning_rate = learning_rate
        self.bytes = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, VOCABULARY))

    def forward(self, text: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.bytes(text) + self.positions.weight[: text.shape[1]]))

    def loss(self, windows: torch.Tensor) -> torch.Tensor:
        """Nats per byte."""
        windows = windows.long()
        return F.cross_entropy(self(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        loss = self.loss(batch[0])
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        self.log("val_loss", self.loss(batch[0]), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)


def digest(model: nn.Module) -> str:
    """Equal on two machines only if every parameter and buffer is, bit for bit."""
    state = model.state_dict().values()
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in state)).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--strategy", default="macfleet", help="'auto' trains on this machine alone")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=192, help=f"a multiple of {HEAD_WIDTH}")
    parser.add_argument("--context", type=int, default=32, help="bytes per window")
    parser.add_argument("--batch-size", type=int, default=8, help="windows per machine")
    parser.add_argument("--seed", type=int, help="without one, every run differs")
    options = parser.parse_args()

    if options.seed is not None:
        L.seed_everything(options.seed, verbose=False)
    model = LanguageModel(options.layers, options.width, options.context)
    train_set, held_out_set = load_windows(options.context)
    trainer = L.Trainer(strategy=options.strategy, max_steps=options.steps)
    trainer.fit(model, DataLoader(train_set, options.batch_size, shuffle=True))
    [metrics] = trainer.validate(model, DataLoader(held_out_set, 64), verbose=False)

    print(f"held-out loss: {metrics['val_loss']:.4f}")
    print(f"sha256: {digest(model)}")


if __name__ == "__main__":
    main()
