"""Who a process is: a throw-away certificate, and the card it shows before anything is encrypted."""

from __future__ import annotations

import datetime
import hashlib
import secrets
import ssl
import struct
import tempfile
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from lightning_fleet.errors import ProtocolError
from lightning_fleet.net.types import PeerId

PROTOCOL_VERSION = 2
MAGIC = b"MACFLEET"
# Every version keeps this layout, so that any two can tell their users that they differ.
CARD = struct.Struct("<8sHI8sHB")


@dataclass(frozen=True)
class Card:
    """Public, and a mere claim until pairing has confirmed it."""

    version: int
    number: int
    peer: PeerId
    port: int
    raw_name: bytes
    """As it was sent. Pairing covers it, and Pythons differ in which characters they can print."""

    @property
    def name(self) -> str:
        return shown_name(self.raw_name.decode(errors="replace"))

    def encode(self) -> bytes:
        name = self.raw_name[:255]
        return (
            CARD.pack(MAGIC, self.version, self.number, bytes.fromhex(self.peer), self.port, len(name)) + name
        )

    @classmethod
    def decode(cls, data: bytes) -> Card:
        if len(data) < CARD.size or not data.startswith(MAGIC):
            raise ProtocolError("it is not a macfleet process")
        _, version, number, peer, port, length = CARD.unpack_from(data)
        return cls(version, number, peer.hex(), port, data[CARD.size : CARD.size + length])


def shown_name(name: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in name[:63]) or "machine"


def peer_id(certificate: bytes) -> PeerId:
    return hashlib.sha256(certificate).hexdigest()[:16]


class Identity:
    """A key that lives as long as one mesh, and its self-signed certificate."""

    def __init__(self) -> None:
        self._key = ec.generate_private_key(ec.SECP256R1())
        name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, secrets.token_hex(16))])
        self._certificate = (
            x509.CertificateBuilder(name, name, self._key.public_key(), x509.random_serial_number())
            # Trust comes from pairing, so a wrong clock must not matter.
            .not_valid_before(datetime.datetime(1960, 1, 1))
            .not_valid_after(datetime.datetime(9999, 1, 1))
            .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
            .sign(self._key, hashes.SHA256())
        )
        self.certificate = self._certificate.public_bytes(serialization.Encoding.DER)
        self.peer = peer_id(self.certificate)

    def contexts(self) -> tuple[ssl.SSLContext, ssl.SSLContext]:
        """For dialling and for answering: mutual TLS 1.3, trusting nobody yet."""
        client, server = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.num_tickets = 0
        # `ssl` loads keys only from files, so the file is encrypted under a password that stays in memory.
        password, pem = secrets.token_hex(32).encode(), serialization.Encoding.PEM
        key = self._key.private_bytes(
            pem, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(password)
        )
        # On Windows a virus scanner may still hold it when we are done. It is of no use to anyone.
        with tempfile.TemporaryDirectory(prefix="macfleet-", ignore_cleanup_errors=True) as folder:
            path = Path(folder, "identity.pem")
            path.write_bytes(key + self._certificate.public_bytes(pem))
            for context in client, server:
                context.minimum_version = ssl.TLSVersion.TLSv1_3
                context.check_hostname = False
                context.verify_mode = ssl.CERT_REQUIRED
                context.load_cert_chain(path, password=password)
        return client, server
