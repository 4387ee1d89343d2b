"""Pretrained models for tests. Downloading them is `make test`'s one use of the real network."""

import functools
import subprocess
import sys

from tests.guard.network_guard import unguarded_environment

GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
_DOWNLOAD = """
import sys, huggingface_hub
files = ["config.json", "generation_config.json", "token*", "vocab.json", "merges.txt", "model.safetensors"]
print(huggingface_hub.snapshot_download(sys.argv[1], allow_patterns=files))
"""


@functools.cache
def downloaded(name):
    """Its folder in the hub cache, which a process outside the network guard fills."""
    env = unguarded_environment()
    done = subprocess.run(
        [sys.executable, "-c", _DOWNLOAD, name], env=env, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, f"Cannot download {name}: {done.stderr}"
    return done.stdout.strip()
