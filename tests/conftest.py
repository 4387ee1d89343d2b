"""Rules for the whole suite: loopback only, repeatable examples, and no process left behind."""

import functools
import gc
import os
import socket
import sys
import tempfile
from pathlib import Path
from unittest import mock

import hypothesis
import pytest
from hypothesis.internal.conjecture import providers

from testbed import fork_server, fresh_code, supervise, why_no_lab
from tests.guard import network_guard

hypothesis.settings.register_profile("suite", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("suite")
# It also draws constants from whichever of our modules are loaded, which depends on the order of the tests.
if not os.environ.get("FUZZ_SECONDS"):
    mock.patch.object(providers, "_get_local_constants", functools.cache(providers.Constants)).start()

MACHINES = pytest.StashKey[list]()
REFUSALS = pytest.StashKey[Path]()


def pytest_configure(config):
    for name in [name for name in os.environ if name.startswith("MACFLEET_")]:
        del os.environ[name]
    os.environ["MACFLEET_INTERFACES"] = "loopback"
    os.environ["MACFLEET_SOLO"] = "off"  # pooling never pays for our small models; tests of that turn it on
    os.environ["HF_HUB_OFFLINE"] = "1"  # tests/models.py downloads what is needed
    os.environ["OMP_NUM_THREADS"] = "1"  # idle threads spin, on cores that other tests need

    folder = tempfile.TemporaryDirectory(prefix="network-guard-")
    config.add_cleanup(folder.cleanup)
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "WIN_PD_OVERRIDE_LOCAL_APPDATA"):
        os.environ[name] = folder.name  # or a developer's saved pairing would be every test's code
    config.stash[REFUSALS] = Path(folder.name, "refusals")
    os.environ[network_guard.RECORD_VARIABLE] = str(config.stash[REFUSALS])
    with socket.socket() as sock:
        os.environ[network_guard.NAMESPACE_VARIABLE] = network_guard.namespace(sock)
    search_path = [str(Path(network_guard.__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, search_path))
    network_guard.install()

    if hasattr(config, "workerinput"):
        fork_server.join()


def pytest_xdist_setupnodes(specs):
    if sys.platform == "linux":
        fork_server.share()
        for spec in specs:
            spec.python = fork_server.PYTHON  # or each worker would import the frameworks again


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    gc.disable()  # imports leave little garbage, and looking for it is a good part of their time
    try:
        return (yield)
    finally:
        gc.freeze()  # a full collection over all these libraries would silence a test's machines for seconds
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_warning_recorded(warning_message):
    """xdist's controller would import a framework for its warning's class, while the workers wait."""
    stock = next(
        kind for kind in warning_message.category.__mro__ if kind.__module__ in ("builtins", "pytest")
    )
    if stock is not warning_message.category:
        warning_message.category, warning_message.message = stock, stock(str(warning_message.message))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker in ("posix", "mlx"):
        if item.get_closest_marker(marker) and sys.platform == "win32":
            pytest.skip(f"Windows has no {marker}")
    if item.get_closest_marker("lab") and (reason := why_no_lab()):
        if os.environ.get("REQUIRE_LAB") == "1":
            pytest.fail(f"REQUIRE_LAB=1, but {reason}", pytrace=False)
        pytest.skip(reason)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    refusals = item.config.stash[REFUSALS]
    if refusals.exists():
        text = refusals.read_text()
        refusals.unlink()
        report.sections.append(("Refused by the network guard", text))
        if not report.failed:
            report.outcome, report.longrepr = "failed", "The test tried to use the real network."
    drifted = [each for each in item.stash.get(MACHINES, []) if "had drifted apart" in each.output]
    if drifted and report.when == "call" and report.passed and not item.get_closest_marker("drifts"):
        # Mending overwrites what differs, after which any test of "one model" would pass.
        report.outcome, report.longrepr = "failed", f"The replica of {drifted[0]} needed mending."
    if report.failed:
        for machine in item.stash.get(MACHINES, []):
            report.sections.append((f"Output of {machine}", machine.output))
    return report


@pytest.fixture(autouse=True)
def _leave_nothing_behind(request):
    # Lightning writes seeds and ranks into the environment, where later tests' children would find them.
    with mock.patch.dict(os.environ), supervise() as machines:
        request.node.stash[MACHINES] = machines
        yield


@pytest.fixture
def code():
    """An invitation that no concurrent test run shares."""
    return fresh_code()
