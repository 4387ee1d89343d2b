"""What a Mac's commands print: written from their documented formats, not captured from a Mac."""

import json

THERMAL_KEY = "com.apple.system.thermalpressurelevel"
IOREG = """+-o AGXAcceleratorG16X  <class AGXAcceleratorG16X, id 0x100000abc, registered, matched, active>
    {
      "model" = "Apple M4 Max"
      "gpu-core-count" = 40
    }"""
DISPLAYS = json.dumps({"SPDisplaysDataType": [{"sppci_cores": "10", "sppci_model": "Apple M4"}]}, indent=2)
PMSET = "System-wide power settings:\nCurrently in use:\n standby              1\n {:<20} {}\n womp   1"
PORTS = "".join(
    f"\nHardware Port: {port}\nDevice: {device}\nEthernet Address: 00:00:5e:00:53:01\n"
    for device, port in {
        "en0": "Ethernet",
        "en1": "Wi-Fi",
        "en2": "Thunderbolt 1",
        "en3": "Thunderbolt 2",
        "en7": "Thunderbolt Ethernet Slot 1",
        "en8": "AX88179A",
    }.items()
)


def interface(name, *lines, flags="UP,BROADCAST,SMART,RUNNING"):
    return f"{name}: flags=8863<{flags}> mtu 1500 index 4\n" + "".join(f"\t{line}\n" for line in lines)


IFCONFIG = "".join(
    [
        interface("lo0", "inet 127.0.0.1 netmask 0xff000000", flags="UP,LOOPBACK,RUNNING"),
        interface("en0", "media: autoselect (none)", "status: inactive", "type: Ethernet"),
        interface("en1", "status: active", "functional type: Cellular", "type: Wi-Fi"),
        interface("en2", "status: active", "type: Ethernet"),
        interface("en4", "status: inactive", "type: IP over Thunderbolt"),
        interface("en7", "status: active", "type: Ethernet"),
        interface("en8", "inet 169.254.3.4 netmask 0xffff0000", "status: active", "type: USB Ethernet"),
        interface("en9", 'agent domain:Skywalk type:NetIf flags:0x8443 desc:"Userspace Networking"'),
        interface("awdl0", "status: active", "type: Wi-Fi"),
        interface("bridge1", "Configuration:", "member: en2 flags=3<LEARNING,DISCOVER>", "status: active"),
        interface("bridge100", "member: vmenet0 flags=3<LEARNING,DISCOVER>", "status: active"),
    ]
)


def _bus(receptacle, speed, *attached):
    tag = {"current_speed_key": speed, "receptacle_id_key": str(receptacle)}
    bus = {"_name": "thunderboltusb4_bus", "domain_uuid_key": f"OWN-{receptacle}", "receptacle_1_tag": tag}
    return bus | ({"_items": attached} if attached else {})


THUNDERBOLT = json.dumps(
    {
        "SPThunderboltDataType": [
            _bus(1, "80 Gb/s", {"_name": "Mac Studio", "domain_uuid_key": "STUDIO"}),
            _bus(2, "40 Gb/s", {"_name": "Dock", "_items": [{"_name": "Air", "domain_uuid_key": "AIR"}]}),
            _bus(3, "40 Gb/s", {"_name": "Drive"}),
            _bus(4, "Up to 120 Gb/s"),
        ]
    }
)
DEVINFO = "".join(
    f"hca_id:\t{device}\n\ttransport:\t\tThunderbolt (100)\n\t\tport:\t1\n\t\t\tstate:\t\t{state}\n\n"
    for device, state in (("rdma_en2", "PORT_ACTIVE (4)"), ("rdma_en3", "PORT_DOWN (1)"))
)

VM_STAT = """Mach Virtual Memory Statistics: (page size of {page} bytes)
Pages free:                               {free}.
Pages active:                            500000.
Pages inactive:                          250000.
Pages speculative:                         3664.
Pages wired down:                        147456.
Pages purgeable:                          {purgeable}.
"Translation faults":                2372711040.
File-backed pages:                       {files}.
Anonymous pages:                         {anonymous}.
Pages stored in compressor:              400000.
Pages occupied by compressor:            {compressor}."""
