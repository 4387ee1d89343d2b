"""How kernels are compiled: on first use, once, without the GIL, and cached on disk where possible."""

import functools
import hashlib
import logging
from collections.abc import Callable
from importlib import resources
from typing import Any, ParamSpec, TypeVar, cast

import numba
from numba.core import types

P = ParamSpec("P")
R = TypeVar("R")
F = TypeVar("F", bound=Callable[..., Any])

log = logging.getLogger("lightning_fleet")

# Writable arrays convert to the read-only types, so each kernel is compiled for one signature.
BYTES_IN = types.Array(types.uint8, 1, "C", readonly=True)
BYTES_OUT = types.Array(types.uint8, 1, "C")
WORDS_IN = types.Array(types.uint16, 1, "C", readonly=True)
WORDS_OUT = types.Array(types.uint16, 1, "C")
FLOATS_IN = types.Array(types.float32, 1, "C", readonly=True)
FLOATS_OUT = types.Array(types.float32, 1, "C")
BOOL, INT, FLOAT = types.boolean, types.int64, types.float32

# Never fastmath: it lets each processor fuse and reorder arithmetic, and so round, in its own way.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def kernel(*argument_types: types.Type) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Compile a function that Python calls. It may close over integers, which become constants."""

    def decorate(function: Callable[P, R]) -> Callable[P, R]:
        compiled = functools.cache(lambda: _compile(function, argument_types))

        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            return compiled()(*args, **kwargs)

        return call

    return decorate


def subroutine(function: F) -> F:
    """Compile a function that only kernels call. It is cached as part of them."""
    return cast(F, numba.njit(**_OPTIONS)(function))


def _compile(function: Callable[P, R], argument_types: tuple[types.Type, ...]) -> Callable[P, R]:
    # numba names a cache file after the function, and notices changes only to that function's own
    # source file. This name also tells apart closures, and versions of the code that they call.
    constants = [str(cell.cell_contents) for cell in function.__closure__ or ()]
    function.__qualname__ = "_".join([function.__name__, *constants, _source_digest()])
    try:
        compiled = numba.njit([argument_types], cache=True, **_OPTIONS)(function)
    except (RuntimeError, OSError) as error:  # No folder is writable, or the disk is full.
        log.debug("Compiling %s without a cache: %s", function.__name__, error)
        compiled = numba.njit([argument_types], **_OPTIONS)(function)
    return cast(Callable[P, R], compiled)


@functools.cache
def _source_digest() -> str:
    files = sorted(resources.files(__package__).iterdir(), key=lambda file: file.name)
    source = b"".join(file.read_bytes() for file in files if file.name.endswith(".py"))
    return hashlib.sha256(source).hexdigest()[:8]
