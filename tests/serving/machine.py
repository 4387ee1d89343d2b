"""What a test's serving process runs. It is apart from `parts`, whose imports would slow every one."""

import time
from pathlib import Path

import huggingface_hub

from lightning_fleet.serving import process
from lightning_fleet.serving.generation import Generation

HOLD, HELD_AT = "hold", 20  # while a file of that name exists, an answer goes no further than this token


def serve_here(core, hub_cache):
    huggingface_hub.constants.HF_HUB_CACHE = hub_cache or huggingface_hub.constants.HF_HUB_CACHE
    if core is not None:
        from benchmarks.harness import keep_to_core  # which imports Lightning

        keep_to_core(core)
    take = Generation.take

    def held(generation, logits):
        while generation.generated == HELD_AT and Path(HOLD).exists():
            time.sleep(0.01)
        take(generation, logits)

    Generation.take = held
    process.main()
