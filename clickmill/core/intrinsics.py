"""Numba intrinsics for SIMD and raw memory access. LLVM picks each CPU's instructions.

None of them checks bounds. Numba's cache does not notice changes here: touch the caller too.
"""

from typing import Any

import numba
from llvmlite import ir
from numba import extending

# Typed as Any, or mypy would ask callers for the typing context, which Numba supplies.
intrinsic: Any = extending.intrinsic


def _load(kind: Any, context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    start = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    pointer = builder.bitcast(builder.gep(start, [arguments[1]]), kind.as_pointer())
    return builder.load(pointer, align=1)


@intrinsic
def word_at(typing: Any, text: Any, at: Any) -> Any:
    """Load the eight bytes from ``at`` as a little-endian uint64."""
    return numba.uint64(text, numba.uint64), lambda *arguments: _load(ir.IntType(64), *arguments)


@intrinsic
def matching(typing: Any, text: Any, at: Any, byte: Any) -> Any:
    """A bit mask of which of the 64 bytes from ``at`` equal ``byte``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, places = (ir.VectorType(ir.IntType(bits), 64) for bits in (8, 32))
        one = builder.insert_element(vector(None), arguments[2], ir.IntType(32)(0))
        wanted = builder.shuffle_vector(one, one, places(None))
        found = _load(vector, context, builder, signature, arguments)
        return builder.bitcast(builder.icmp_unsigned("==", found, wanted), ir.IntType(64))

    return numba.uint64(text, numba.uint64, numba.uint8), generate


@intrinsic
def count_ones(typing: Any, bits: Any) -> Any:
    """Count the bits that are set (popcount)."""
    return numba.uint64(numba.uint64), lambda context, builder, _, args: builder.ctpop(args[0])


@intrinsic
def trailing_zeros(typing: Any, bits: Any) -> Any:
    """Count the zero bits below the lowest set bit: 64 if none is set."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], ir.IntType(1)(0))

    return numba.uint64(numba.uint64), generate


@intrinsic
def item_at(typing: Any, address: Any, index: Any, like: Any) -> Any:
    """Load item ``index`` of the array at a raw address. Its type is that of ``like``."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start = builder.inttoptr(arguments[0], context.get_value_type(like).as_pointer())
        return builder.load(builder.gep(start, [arguments[1]]))

    return like(address, index, like), generate


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    """Prefetch an address's cache line into every cache level, for writing."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, number = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), *map(number, (1, 3, 1))])

    return numba.void(address), generate


def _vector_at(context: Any, builder: Any, kind: Any, array: Any, at: Any, lanes: int) -> Any:
    start = context.make_array(kind)(context, builder, array).data
    vector = ir.VectorType(context.get_value_type(kind.dtype), lanes)
    return builder.bitcast(builder.gep(start, [at]), vector.as_pointer())


@intrinsic
def add_scaled(typing: Any, target: Any, to: Any, source: Any, at: Any, by: Any, lanes: Any) -> Any:
    """``target[to:] += by * source[at:]`` on flat indices, for as many values as ``lanes`` has.

    The target is fp32. The source is fp32, or the bits of bf16 as uint16.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        into = _vector_at(context, builder, target, arguments[0], arguments[1], len(lanes))
        place = _vector_at(context, builder, source, arguments[2], arguments[3], len(lanes))
        values, totals = builder.load(place, align=1), builder.load(into, align=1)
        words = ir.VectorType(ir.IntType(32), len(lanes))
        if source.dtype == numba.uint16:
            bits = builder.shl(builder.zext(values, words), words([16] * len(lanes)))
            values = builder.bitcast(bits, totals.type)
        factor = builder.insert_element(totals.type(None), arguments[4], ir.IntType(32)(0))
        factors = builder.shuffle_vector(factor, factor, words(None))
        builder.store(builder.fadd(totals, builder.fmul(factors, values)), into, align=1)

    return numba.void(target, numba.intp, source, numba.intp, numba.float32, lanes), generate


@intrinsic
def copy_rounded(typing: Any, target: Any, to: Any, source: Any, at: Any, lanes: Any) -> Any:
    """``target[to:] = source[at:]`` on flat indices, from fp32 to fp32 or bf16 (ties to even)."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        into = _vector_at(context, builder, target, arguments[0], arguments[1], len(lanes))
        place = _vector_at(context, builder, source, arguments[2], arguments[3], len(lanes))
        values = builder.load(place, align=1)
        if target.dtype == numba.uint16:
            words, halves = (ir.VectorType(ir.IntType(bits), len(lanes)) for bits in (32, 16))
            one, half, shift = (words([number] * len(lanes)) for number in (1, 0x7FFF, 16))
            bits = builder.bitcast(values, words)
            odd = builder.and_(builder.lshr(bits, shift), one)
            rounded = builder.add(bits, builder.add(half, odd))
            values = builder.trunc(builder.lshr(rounded, shift), halves)
        builder.store(values, into, align=1)

    return numba.void(target, numba.intp, source, numba.intp, lanes), generate
