"""The classifier of digits.py in an ordinary Accelerate loop. Run it on each machine, with the same code:

MACFLEET_CODE=7-amber-fox-river accelerate launch --config fleet.yaml accelerate_digits.py
"""

import argparse

import torch
import torch.nn.functional as F
from accelerate import Accelerator
from digits import Classifier, Digits, digest


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=8)
    options = parser.parse_args()

    accelerator, data, model = Accelerator(), Digits(), Classifier().layers
    data.setup("fit")
    optimizer = torch.optim.AdamW(model.parameters(), 2e-3)
    model, optimizer, train, held_out = accelerator.prepare(
        model, optimizer, data.train_dataloader(), data.val_dataloader()
    )
    for _ in range(options.epochs):
        model.train()
        for images, labels in train:
            accelerator.backward(F.cross_entropy(model(images), labels))
            optimizer.step()
            optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            hits = [
                accelerator.gather_for_metrics(model(images).argmax(1) == labels)
                for images, labels in held_out
            ]
        print(f"held-out accuracy: {torch.cat(hits).float().mean():.4f}")
    accelerator.end_training()
    print(f"sha256: {digest(model)}")


if __name__ == "__main__":
    main()
