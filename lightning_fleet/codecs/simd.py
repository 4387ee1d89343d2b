"""Portable vector code for kernels.

An `@unrolled` function runs once, while a kernel that calls it is compiled. Its arithmetic on `Lanes`
writes LLVM vector instructions, which LLVM cuts to the processor's width (NEON, SSE, AVX). Unlike a
loop left to the auto-vectoriser, the result is always vector code, compiles quickly, and rounds
every operation in the order written, on every processor.
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import intrinsic
from numpy.typing import DTypeLike, NDArray

Operand: TypeAlias = "Lanes | float | NDArray[Any]"

ROW = 16  # Lanes to work on at a time, so that what is in use fits in registers. Packed codes depend on it.
_LANE_NUMBER = ir.IntType(32)


@dataclass(frozen=True)
class Lanes:
    """A vector in the code being compiled. As in numpy, constants and single lanes broadcast."""

    builder: ir.IRBuilder
    value: ir.Value
    dtype: np.dtype[Any]

    def __len__(self) -> int:
        return int(self.value.type.count)

    def __getitem__(self, lanes: slice | NDArray[Any]) -> Lanes:
        return self._shuffle(self, np.arange(len(self))[lanes])

    def __add__(self, other: Operand) -> Lanes:
        return self._apply(other, f="fadd", i="add", u="add")

    def __sub__(self, other: Operand) -> Lanes:
        return self._apply(other, f="fsub", i="sub", u="sub")

    def __mul__(self, other: Operand) -> Lanes:
        return self._apply(other, f="fmul", i="mul", u="mul")

    def __truediv__(self, other: Operand) -> Lanes:
        return self._apply(other, f="fdiv")

    def __and__(self, other: Operand) -> Lanes:
        return self._apply(other, i="and_", u="and_")

    def __or__(self, other: Operand) -> Lanes:
        return self._apply(other, i="or_", u="or_")

    def __xor__(self, other: Operand) -> Lanes:
        return self._apply(other, i="xor", u="xor")

    def __lshift__(self, other: Operand) -> Lanes:
        return self._apply(other, i="shl", u="shl")

    def __rshift__(self, other: Operand) -> Lanes:
        return self._apply(other, i="ashr", u="lshr")

    def __lt__(self, other: Lanes | float) -> Lanes:
        return self._compare("<", other)

    def __gt__(self, other: Lanes | float) -> Lanes:
        return self._compare(">", other)

    def choose(self, if_true: Lanes, if_false: Operand) -> Lanes:
        """`np.where`, with these lanes as the condition."""
        first, second = if_true.spread(len(self))._pair(if_false)
        condition = self.spread(len(first))
        return self._new(self.builder.select(condition.value, first.value, second.value), first.dtype)

    def branch(self) -> Any:
        """Branch on one boolean lane: `with lane.branch() as (then, otherwise): with then: ...`."""
        return self.builder.if_else(_scalar(self))

    def minimum(self, other: Lanes | float) -> Lanes:
        return (self < other).choose(self, other)

    def maximum(self, other: Lanes | float) -> Lanes:
        return (self > other).choose(self, other)

    def sqrt(self) -> Lanes:
        name = f"llvm.sqrt.v{len(self)}f{8 * self.dtype.itemsize}"
        signature = ir.FunctionType(self.value.type, [self.value.type])
        function = cgutils.get_or_insert_function(self.builder.module, signature, name)
        return self._new(self.builder.call(function, [self.value]))

    def astype(self, dtype: DTypeLike) -> Lanes:
        """Convert integers or booleans to another integer type, or to floats."""
        target, signed = np.dtype(dtype), self.dtype.kind == "i"
        if target.kind == "f":
            convert = self.builder.sitofp if signed else self.builder.uitofp
        elif target.itemsize < self.dtype.itemsize:
            convert = self.builder.trunc
        else:
            convert = self.builder.sext if signed else self.builder.zext
        return self._new(convert(self.value, _vector(target, len(self))), target)

    def view(self, dtype: DTypeLike) -> Lanes:
        count = len(self) * self.dtype.itemsize // np.dtype(dtype).itemsize
        return self._new(self.builder.bitcast(self.value, _vector(dtype, count)), dtype)

    def halves(self) -> tuple[Lanes, Lanes]:
        return self[: len(self) // 2], self[len(self) // 2 :]

    def rows(self) -> Iterator[Lanes]:
        return (self[start : start + ROW] for start in range(0, len(self), ROW))

    def join(self, other: Lanes) -> Lanes:
        """These lanes, then as many more from `other`."""
        return self._shuffle(other, range(2 * len(self)))

    def spread(self, count: int) -> Lanes:
        """These lanes, repeated until there are at least `count`."""
        return self if len(self) >= count else self[np.arange(count) % len(self)]

    def fold(self, combine: Callable[[Lanes, Lanes], Lanes]) -> Lanes:
        """Reduce to one lane: row after row, and then half against half."""
        lanes = functools.reduce(combine, self.rows())
        while len(lanes) > 1:
            lanes = combine(*lanes.halves())
        return lanes

    def sum(self) -> Lanes:
        return self.fold(Lanes.__add__)

    def constant(self, values: float | NDArray[Any], dtype: DTypeLike | None = None) -> Lanes:
        array = np.atleast_1d(np.asarray(values, self.dtype if dtype is None else dtype))
        return self._new(ir.Constant(_vector(array.dtype, len(array)), array.tolist()), array.dtype)

    def _new(self, value: ir.Value, dtype: DTypeLike | None = None) -> Lanes:
        return Lanes(self.builder, value, self.dtype if dtype is None else np.dtype(dtype))

    def _shuffle(self, other: Lanes, lanes: Iterable[int]) -> Lanes:
        mask = self.constant(np.fromiter(lanes, int), np.int32)
        return self._new(self.builder.shuffle_vector(self.value, other.value, mask.value))

    def _pair(self, other: Operand) -> tuple[Lanes, Lanes]:
        if not isinstance(other, Lanes):
            other = self.constant(other)
        if other.dtype != self.dtype:
            raise TypeError(f"Cannot combine lanes of {self.dtype} and {other.dtype}. Convert one first.")
        return self.spread(len(other)), other.spread(len(self))

    def _apply(self, other: Operand, **instructions: str) -> Lanes:
        left, right = self._pair(other)
        return self._new(getattr(self.builder, instructions[self.dtype.kind])(left.value, right.value))

    def _compare(self, operator: str, other: Operand) -> Lanes:
        left, right = self._pair(other)
        method = {"f": "fcmp_ordered", "i": "icmp_signed", "u": "icmp_unsigned"}[self.dtype.kind]
        return self._new(getattr(self.builder, method)(operator, left.value, right.value), bool)


@dataclass(frozen=True)
class Memory:
    """An array in the code being compiled. Access needs no alignment, and no bounds are checked."""

    builder: ir.IRBuilder
    data: ir.Value

    def load(self, index: Lanes, dtype: DTypeLike, count: int = 1) -> Lanes:
        """The `count` values of `dtype` that start at the array's element `index`."""
        value = self.builder.load(self._pointer(index, _vector(dtype, count)), align=1)
        return Lanes(self.builder, value, np.dtype(dtype))

    def rows(self, index: Lanes, dtype: DTypeLike, count: int) -> Iterator[Lanes]:
        """The rows of `load(index, dtype, count)` from an array of `dtype`, each loaded when it is wanted."""
        return (self.load(index + start, dtype, ROW) for start in range(0, count, ROW))

    def store(self, index: Lanes, lanes: Lanes) -> None:
        self.builder.store(lanes.value, self._pointer(index, lanes.value.type), align=1)

    def _pointer(self, index: Lanes, vector: ir.VectorType) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(self.data, [_scalar(index)]), vector.as_pointer())


def unrolled(returns: types.Type = types.void) -> Callable[[Callable[..., Lanes | None]], Callable[..., Any]]:
    """Let kernels call a function on `Lanes`.

    Arrays reach it as `Memory`, and numbers as one lane. A parameter annotated `int` must be given a
    constant, and is an ordinary integer.
    """

    def decorate(function: Callable[..., Lanes | None]) -> Callable[..., Any]:
        parameters = inspect.signature(function, eval_str=True).parameters.values()

        def generate(context: Any, builder: ir.IRBuilder, signature: Any, values: list[ir.Value]) -> Any:
            arguments = (
                kind.literal_value if parameter.annotation is int else _wrap(context, builder, kind, value)
                for parameter, kind, value in zip(parameters, signature.args, values, strict=True)
            )
            result = function(*arguments)
            return context.get_dummy_value() if result is None else _scalar(result)

        def resolve(typing_context: Any, *kinds: types.Type) -> Any:
            return returns(*kinds), generate

        # numba matches a call's arguments against the signature of `resolve`.
        names = ["typing_context", *(parameter.name for parameter in parameters)]
        positional = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
        vars(resolve)["__signature__"] = inspect.Signature(positional)
        resolve.__name__ = function.__name__
        callable_from_kernels: Callable[..., Any] = intrinsic(prefer_literal=True)(resolve)
        return callable_from_kernels

    return decorate


def _wrap(context: Any, builder: ir.IRBuilder, kind: types.Type, value: ir.Value) -> Lanes | Memory:
    if isinstance(kind, types.Array):
        return Memory(builder, context.make_array(kind)(context, builder, value).data)
    dtype = np.dtype(str(types.unliteral(kind)))
    return Lanes(builder, builder.insert_element(_vector(dtype, 1)(None), value, _LANE_NUMBER(0)), dtype)


def _scalar(lanes: Lanes) -> ir.Value:
    return lanes.builder.extract_element(lanes.value, _LANE_NUMBER(0))


def _vector(dtype: DTypeLike, count: int) -> ir.VectorType:
    dtype = np.dtype(dtype)
    if dtype == np.float32:
        return ir.VectorType(ir.FloatType(), count)
    return ir.VectorType(ir.IntType(1 if dtype.kind == "b" else 8 * dtype.itemsize), count)
