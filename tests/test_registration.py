"""The name "macfleet" is known without an import of ours, and costs other programs nothing."""

import os
import subprocess
import sys
import textwrap
from types import SimpleNamespace

import pytest

import lightning_fleet
from lightning_fleet import errors, registration


def python(script, **env):
    done = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script)],
        env={**os.environ, **env},
        capture_output=True,
        text=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_importing_the_package_loads_only_the_standard_library():
    assert python("""
        import sys
        before = set(sys.modules)
        import lightning_fleet
        lightning_fleet.registration.register()
        print(sorted(m for m in set(sys.modules) - before if m.split(".")[0] not in sys.stdlib_module_names))
        print(sum(type(finder).__module__.startswith("lightning_fleet") for finder in sys.meta_path))
    """) == ["['lightning_fleet', 'lightning_fleet.registration']", "1"]


def test_the_entry_point_registers_lazily_and_leaves_other_backends_alone(tmp_path):
    assert python(
        """
        import os, sys
        import torch.distributed as dist

        print(dist.is_backend_available("macfleet"), dist.get_default_backend_for_device("cpu"))
        store = dist.FileStore(os.environ["STORE"], 1)
        dist.init_process_group("cpu:gloo", store=store, rank=0, world_size=1)
        print(dist.group.WORLD.name())
        dist.destroy_process_group()

        import lightning.pytorch.strategies as new, pytorch_lightning.strategies as old
        print(type(new.__loader__).__name__, type(old.__spec__.loader).__name__)
        print(sorted(name for name in sys.modules if name.startswith("lightning_fleet")))

        sys.modules["lightning_fleet.registration"].load = lambda target: lambda: target
        print(new.StrategyRegistry.get("macfleet"), old.StrategyRegistry.get("macfleet"))
        """,
        STORE=str(tmp_path / "store"),
        GLOO_SOCKET_IFNAME={"darwin": "lo0", "win32": "Loopback Pseudo-Interface 1"}.get(sys.platform, "lo"),
    ) == [
        "True gloo",
        "gloo",
        "SourceFileLoader SourceFileLoader",
        "['lightning_fleet', 'lightning_fleet.registration']",
        "lightning_fleet.lightning.FleetStrategy lightning_fleet.lightning.legacy.FleetStrategy",
    ]


@pytest.mark.parametrize("imports", ["torch, lightning_fleet", "lightning_fleet, torch"])
def test_our_import_registers_when_autoloading_is_off(imports):
    script = f"import {imports}; print(torch.distributed.is_backend_available('macfleet'))"
    assert python(script, TORCH_DEVICE_BACKEND_AUTOLOAD="0") == ["True"]


def test_a_framework_that_has_changed_is_reported_without_breaking_its_import(caplog):
    registration._run_hook("lightning.pytorch.strategies", SimpleNamespace())
    assert "'macfleet' is not available in lightning.pytorch.strategies" in caplog.text


def test_every_public_name_loads():
    assert lightning_fleet.PeerError is errors.PeerError
    assert all(getattr(lightning_fleet, name).__name__ == name for name in lightning_fleet.__all__)
    with pytest.raises(AttributeError, match="Fleet_strategy"):
        _ = lightning_fleet.Fleet_strategy
