"""Fine-tune an mlx-lm model with LoRA on Python's standard library. Run it on each machine:

    MACFLEET_CODE=7-amber-fox-river MACFLEET_NODES=2 python examples/mlx_lora.py

The text is the running interpreter's own source, so use one version of Python on all machines.
Each machine ends with the same folder `adapters`, for `mlx_lm.generate --adapter-path adapters`.
"""

import argparse
import json
import sysconfig
from pathlib import Path

import mlx.core as mx
import mlx.optimizers
import mlx_lm
from mlx import nn
from mlx.utils import tree_flatten
from mlx_lm.tuner.utils import linear_to_lora_layers

from lightning_fleet import MLXFleet

WINDOW = 33
HELD_OUT = 16
ADAPTER = {"num_layers": 2, "lora_parameters": {"rank": 8, "scale": 20.0, "dropout": 0.0}}


def loss_fn(model: nn.Module, windows: mx.array) -> mx.array:
    return nn.losses.cross_entropy(
        model(windows[:, :-1]).astype(mx.float32), windows[:, 1:], reduction="mean"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch-size", type=int, default=4, help="per machine")
    parser.add_argument("--learning-rate", type=float, default=1e-4)
    options = parser.parse_args()

    model, tokenizer = mlx_lm.load(options.model)
    model.freeze()
    linear_to_lora_layers(model, ADAPTER["num_layers"], ADAPTER["lora_parameters"])
    text = Path(sysconfig.get_path("stdlib"), "argparse.py").read_text("utf-8")
    tokens = mx.array([token for line in text.splitlines(keepends=True) for token in tokenizer.encode(line)])
    windows = tokens[: len(tokens) // WINDOW * WINDOW].reshape(-1, WINDOW)
    optimizer, step = mlx.optimizers.Adam(options.learning_rate), nn.value_and_grad(model, loss_fn)

    with MLXFleet(model, optimizer) as fleet:
        print(f"held-out loss: {loss_fn(model, windows[-HELD_OUT:]).item():.4f}")
        batches = fleet.shard(windows[:-HELD_OUT], batch_size=options.batch_size, shuffle=True)
        while optimizer.step < options.steps:
            for batch in batches:
                loss, gradients = step(model, batch)
                optimizer.update(model, fleet.average(gradients, loss))
                mx.eval(model.parameters(), optimizer.state)
                if optimizer.step == options.steps:
                    break
    print(f"held-out loss: {loss_fn(model, windows[-HELD_OUT:]).item():.4f}")

    Path("adapters").mkdir(exist_ok=True)
    Path("adapters/adapter_config.json").write_text(json.dumps(ADAPTER))
    mx.save_safetensors("adapters/adapters.safetensors", dict(tree_flatten(model.trainable_parameters())))


if __name__ == "__main__":
    main()
