import ctypes
import json
import shlex
from types import SimpleNamespace
from unittest import mock

import pytest

from lightning_fleet import host
from lightning_fleet.host import Interface


@pytest.fixture
def kernel32(monkeypatch, pretend):
    def power_status(status):
        status[:4] = [0, 2, 18, 1]  # off mains, low, 18%, battery saver on
        return 1

    def query(handle, is_low):
        is_low[0] = 1
        return 1

    library = mock.Mock(GetSystemPowerStatus=power_status, QueryMemoryResourceNotification=query)
    library.CreateMemoryResourceNotification.return_value = 7
    monkeypatch.setattr(ctypes, "WinDLL", {"kernel32": library}.get, raising=False)
    pretend("Windows", battery=SimpleNamespace(percent=18, power_plugged=False))
    return library


def test_condition(kernel32):
    condition = host.read_condition()
    assert condition == host.Condition(None, 18.0, True, True, 2, condition.free_memory_bytes)
    assert kernel32.CloseHandle.call_args.args[0].value == 7


@pytest.mark.parametrize("handle", [None, 7])
def test_failing_calls_are_unknown(kernel32, handle):
    kernel32.GetSystemPowerStatus = kernel32.QueryMemoryResourceNotification = lambda *_: 0
    kernel32.CreateMemoryResourceNotification.return_value = handle
    condition = host.read_condition()
    assert (condition.low_power, condition.memory_pressure) == (None, None)


def test_chip(kernel32, commands):
    assert host.read_hardware().chip is None
    commands.script("reg", r"printf '\r\nHKEY\r\n    ProcessorNameString    REG_SZ    AMD Ryzen 7  \r\n\r\n'")
    assert host.read_hardware().chip == "AMD Ryzen 7"


def test_interfaces(kernel32, commands):
    assert host.read_interfaces() is None
    keys = ("Name", "InterfaceDescription", "InterfaceType", "Virtual", "MediaConnectState")
    rows = [
        ("WLAN", "Intel(R) Wi-Fi 6", 71, False, 1),
        ("Ethernet", "Realtek PCIe GbE", 6, False, 2),
        ("Ethernet 2", "USB4(TM) P2P Network Adapter", 6, False, 1),
        ("vEthernet", "Hyper-V Virtual Ethernet Adapter", 6, True, 0),
    ]
    listing = json.dumps([dict(zip(keys, row, strict=True)) for row in rows])
    commands.script("powershell", f"echo {shlex.quote(listing)}")
    assert host.read_interfaces() == {
        "WLAN": Interface("wifi", True),
        "Ethernet": Interface("ethernet", False),
        "Ethernet 2": Interface("thunderbolt", True),
        "vEthernet": Interface("other", None),
    }
