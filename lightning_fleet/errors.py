"""What can go wrong. Every message names the cause and the fix."""

import msgspec

# What msgspec raises for bytes that are not what was asked for.
UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)


class FleetError(RuntimeError):
    """The base of this package's errors."""


class SettingsError(FleetError, ValueError):
    """A setting is unknown or has a value that cannot be used."""


class UnsupportedError(FleetError):
    """The program asks for something that cannot work on a fleet."""


class RendezvousError(FleetError):
    """The fleet did not form, or could not be joined."""


class MismatchError(FleetError):
    """Machines disagree about the job: its model, data, settings or order of operations."""


class PeerError(FleetError):
    """Another machine is gone or does not answer, and the work cannot go on without it."""


class QuorumError(PeerError):
    """Too few machines are left to go on."""


class ProtocolError(FleetError):
    """Bytes from another machine break the protocol or one of its limits."""
