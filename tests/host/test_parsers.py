"""No output, however mangled, crashes a parser or yields a value that cannot be sent."""

from functools import partial

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_fleet.host import linux, macos, macos_links, windows
from tests.host import samples

PARSERS = [
    (macos.parse_gpu_cores, samples.IOREG),
    (macos.parse_profiled_gpu_cores, samples.DISPLAYS),
    (macos.parse_thermal_level, f"{samples.THERMAL_KEY} 1"),
    (macos.parse_low_power, samples.PMSET.format("powermode", 1)),
    (macos.parse_memory_pressure, "2"),
    (macos_links.parse_hardware_ports, samples.PORTS),
    (partial(macos_links.parse_interfaces, ports={}), samples.IFCONFIG),
    (partial(macos_links.parse_cables, ports={}), samples.THUNDERBOLT),
    (macos_links.parse_version, "26.2"),
    (macos_links.parse_rdma_devices, samples.DEVINFO),
    (linux.parse_chip, "model name\t: AMD EPYC"),
    (linux.parse_low_power, "low-power"),
    (linux.parse_memory_pressure, "some avg10=11.00\nfull avg10=2.00"),
    (windows.parse_chip, "    ProcessorNameString    REG_SZ    AMD Ryzen 7"),
    (windows.parse_adapters, '[{"Name": "WLAN", "InterfaceType": 71, "MediaConnectState": 1}]'),
]


@pytest.mark.parametrize(("parse", "sample"), PARSERS, ids=range(len(PARSERS)))
@settings(max_examples=40)
@given(data=st.data())
def test_mangled_output(parse, sample, data):
    assert parse(sample)
    start = data.draw(st.integers(0, len(sample)))
    end = data.draw(st.integers(start, len(sample)))
    noise = data.draw(st.text() | st.sampled_from(["9" * 5000, "\n", "null", "-", "\u00b2", "[" * 5000]))
    msgspec.msgpack.encode(parse(sample[:start] + noise + sample[end:]))


def test_endlessly_nested_output_is_unknown():
    assert macos_links.parse_cables('{"SPThunderboltDataType": [' + '{"_items": [' * 50_000, {}) is None
    assert windows.parse_adapters('[{"Other": ' + "[" * 500_000) is None
