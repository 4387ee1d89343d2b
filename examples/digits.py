"""Classify handwritten digits with a small CNN. Run it on each machine, with the same code:

    MACFLEET_CODE=7-amber-fox-river MACFLEET_NODES=3 python examples/digits.py

The data is scikit-learn's bundled copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak, from the UCI Machine Learning Repository: 1,797 images of 8 x 8 pixels.
"""

import argparse
import hashlib

import lightning as L
import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.classification import MulticlassAccuracy


class Digits(L.LightningDataModule):
    def __init__(self, batch_size: int = 32, noise: float = 0.15) -> None:
        super().__init__()
        self.batch_size = batch_size
        self.noise = noise

    def setup(self, stage: str) -> None:
        pixels, digits = load_digits(return_X_y=True)
        images = torch.tensor(pixels, dtype=torch.float32).view(-1, 1, 8, 8) / 16
        labels = torch.tensor(digits, dtype=torch.int64)
        held_out = torch.arange(len(labels)) % 5 == 0
        self.train_set = TensorDataset(images[~held_out], labels[~held_out])
        self.held_out_set = TensorDataset(images[held_out], labels[held_out])

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train_set, self.batch_size, shuffle=True)

    def val_dataloader(self) -> DataLoader:
        return DataLoader(self.held_out_set, 128)

    def on_after_batch_transfer(self, batch: list[torch.Tensor], dataloader_idx: int) -> list[torch.Tensor]:
        images, labels = batch
        if self.trainer.training:
            images = images + self.noise * torch.randn_like(images)
        return [images, labels]


def convolution(channels_in: int, channels_out: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(channels_in, channels_out, 3, padding=1, bias=False),
        nn.BatchNorm2d(channels_out),
        nn.ReLU(),
    )


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            convolution(1, 32),
            convolution(32, 64),
            nn.MaxPool2d(2),
            convolution(64, 128),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Linear(128 * 2 * 2, 10),
        )
        self.accuracy = MulticlassAccuracy(num_classes=10, average="micro")

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.layers(images)

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        images, labels = batch
        loss = F.cross_entropy(self(images), labels)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: list[torch.Tensor]) -> None:
        images, labels = batch
        logits = self(images)
        self.accuracy.update(logits, labels)
        self.log("val_loss", F.cross_entropy(logits, labels), sync_dist=True)
        self.log("val_accuracy", self.accuracy, prog_bar=True)

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.03, momentum=0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)
        return {"optimizer": optimizer, "lr_scheduler": schedule}


def digest(model: nn.Module) -> str:
    """Equal on two machines only if every parameter and buffer is, bit for bit."""
    state = model.state_dict().values()
    return hashlib.sha256(b"".join(tensor.cpu().numpy().tobytes() for tensor in state)).hexdigest()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--strategy", default="macfleet", help="'auto' trains on this machine alone")
    parser.add_argument("--epochs", type=int, default=8)
    parser.add_argument("--batch-size", type=int, default=32, help="per machine")
    parser.add_argument("--seed", type=int, help="without one, every run differs")
    options = parser.parse_args()

    if options.seed is not None:
        L.seed_everything(options.seed, verbose=False)
    model = Classifier()
    trainer = L.Trainer(strategy=options.strategy, max_epochs=options.epochs, log_every_n_steps=5)
    trainer.fit(model, Digits(options.batch_size))

    print(f"held-out loss: {trainer.callback_metrics['val_loss']:.4f}")
    print(f"held-out accuracy: {trainer.callback_metrics['val_accuracy']:.4f}")
    print(f"sha256: {digest(model)}")


if __name__ == "__main__":
    main()
