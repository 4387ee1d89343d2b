"""What the processes of a serving fleet say to each other."""

from __future__ import annotations

from msgspec import Struct

from lightning_fleet import host
from lightning_fleet.net import PeerId
from lightning_fleet.serving.manifest import Manifest
from lightning_fleet.serving.options import Engine
from lightning_fleet.serving.placement import Part


class Piece(Struct, frozen=True, array_like=True):
    """A tensor, or a run of its rows or columns."""

    name: str
    axis: int | None = None
    start: int = 0
    length: int = 0

    @property
    def index(self) -> tuple[slice, ...]:
        if self.axis is None:
            return ()
        return (*[slice(None)] * self.axis, slice(self.start, self.start + self.length))


class Sockets(Struct, frozen=True):
    """How MLX's own links could reach a machine."""

    addresses: dict[PeerId, str]  # its own, as each peer reaches it
    port: int
    rdma: host.Rdma
    cables: list[host.Cable]


class Network(Struct, frozen=True):
    """One rank's setting for `mlx.core.distributed`."""

    backend: str
    variables: dict[str, str]
    files: dict[str, bytes]  # by the variable that must name each


# Calls. Each opens a line of its own, on which the answers come.


class Survey(Struct, frozen=True, tag=True):
    """Answered by `Resources`. Then whatever comes on the line is echoed, until a False."""

    engine: Engine


class Resources(Struct, frozen=True):
    free: int
    speed: float
    sockets: Sockets | None


class Describe(Struct, frozen=True, tag=True):
    """Answered by the `Manifest` of a copy in that machine's hub cache, or None."""

    name: str


class Has(Struct, frozen=True, tag=True):
    name: str
    revision: str


class Fetch(Struct, frozen=True, tag=True):
    """Answered by one tensor for each piece."""

    name: str
    revision: str | None
    pieces: list[Piece]


class Load(Struct, frozen=True, tag=True):
    """Answered by `Loading` until that is done."""

    deployment: str
    members: list[PeerId]
    part: Part
    manifest: Manifest
    holder: PeerId  # of the weights
    adapter: bytes | None
    dtype: str
    network: Network | None  # for the MLX engine


class Loading(Struct, frozen=True):
    fraction: float
    is_done: bool = False


class Drop(Struct, frozen=True, tag=True):
    deployment: str


class Broken(Struct, frozen=True, tag=True):
    """To the head: a step has failed."""

    deployment: str
    reason: str


class Dismiss(Struct, frozen=True, tag=True):
    pass


Call = Survey | Describe | Has | Fetch | Load | Drop | Broken | Dismiss

# Steps. Each machine takes those of all models from one queue, and only the head starts any.


class Step(Struct, frozen=True, tag=True):
    deployment: str
    request: int
    tokens: list[int]
    is_returning: bool = False  # from a pipeline's last stage


class Forget(Struct, frozen=True, tag=True):
    deployment: str
    request: int


Work = Step | Forget
