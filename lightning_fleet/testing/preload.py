"""Imported once by the fork server, which saves every child several seconds."""

import contextlib
import importlib

_MODULES = (
    "numpy.random",
    "torch._dynamo",
    "torch.utils.tensorboard",
    "zeroconf.asyncio",
    "pytest",
    "peft",
    "lightning_fleet.codecs.rotated",
    "lightning_fleet.lightning",
    "lightning_fleet.pytorch.rendezvous",
    "lightning_fleet.testing.child",
)

for _name in _MODULES:
    with contextlib.suppress(ImportError):
        importlib.import_module(_name)

# numba sets itself up when it loads its first kernel, which takes longer than the loading.
importlib.import_module("numba.core.registry").cpu_target.target_context.refresh()
