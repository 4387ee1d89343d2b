"""The codecs in plain numpy, written from the layouts in their docstrings. Slow, and sharing no code."""

import itertools

import ml_dtypes
import numpy as np

F32 = np.float32
LEVELS = {1: [1], 2: [3, 10], 4: [6, 18, 31, 44, 58, 75, 96, 127]}
THRESHOLDS = {1: [], 2: [0.982], 4: [0.258, 0.522, 0.800, 1.099, 1.437, 1.844, 2.401]}
POSITION = np.arange(256)
HADAMARD = 1 - 2 * (np.bitwise_count(POSITION[:, None] & POSITION).astype(int) % 2)


def encode(name, values, seed=0, ratio=20.0):
    with np.errstate(all="ignore"):
        if name.endswith("bit"):
            return encode_rotated(values, seed, int(name[0]))
        if name == "topk":
            return encode_topk(values, ratio)
        return {"none": np.ndarray.tobytes, "fp16": encode_fp16, "bf16": encode_bf16, "int8": encode_int8}[
            name
        ](values)


def decode(name, data, count):
    with np.errstate(all="ignore"):
        if name.endswith("bit"):
            return decode_rotated(data, count, int(name[0]))
        return {
            "none": decode_none,
            "fp16": decode_fp16,
            "bf16": decode_bf16,
            "int8": decode_int8,
            "topk": decode_topk,
        }[name](data, count)


def blocks_of(values):
    return np.pad(values, (0, -len(values) % 256)).reshape(-1, 256)


def decode_none(data, count):
    return np.frombuffer(data, F32, count)


def encode_bf16(values):
    return values.astype(ml_dtypes.bfloat16).tobytes()


def decode_bf16(data, count):
    return np.frombuffer(data, ml_dtypes.bfloat16, count).astype(F32)


def encode_fp16(values):
    peak = float(np.abs(values[np.isfinite(values)]).max(initial=0))
    exponent = max(power for power in range(-126, 127) if peak * 2.0**power <= 65504)
    return np.int16(exponent).tobytes() + (values * F32(2.0**exponent)).astype(np.float16).tobytes()


def decode_fp16(data, count):
    exponent = int.from_bytes(data[:2], "little", signed=True)
    return np.frombuffer(data[2:], np.float16, count).astype(F32) * F32(2.0**-exponent)


def encode_int8(values):
    data = b""
    for block in blocks_of(values):
        step = np.abs(block).max() / F32(127)
        codes = np.rint(block / step).clip(-127, 127) if 0 < step < np.inf else np.zeros(256)
        data += step.tobytes() + codes.astype(np.int8).tobytes()
    return data


def decode_int8(data, count):
    records = np.frombuffer(data, [("step", F32), ("codes", np.int8, 256)])
    return (records["codes"] * records["step"][:, None]).ravel()[:count]


def index_layout(count, kept):
    low_bits = int(np.log2(count / kept))
    return low_bits, kept * low_bits + kept + ((count - 1) >> low_bits)


def encode_topk(values, ratio):
    count = len(values)
    sizes = {k: 6 + 2 * k + -(-index_layout(count, k)[1] // 8) for k in range(1, count + 1)}
    affordable = max((k for k, size in sizes.items() if size <= 4 * count / ratio), default=1)
    kept = min(affordable, np.count_nonzero(values))
    if not kept:
        return bytes(4)
    indices = np.sort(np.argsort(-np.abs(values), kind="stable")[:kept])
    low_bits, length = index_layout(count, kept)
    bits = np.zeros(length, np.uint8)
    bits[: kept * low_bits] = (indices[:, None] >> np.arange(low_bits) & 1).ravel()
    bits[kept * low_bits + np.arange(kept) + (indices >> low_bits)] = 1
    packed = np.packbits(bits, bitorder="little")
    return np.uint32(kept).tobytes() + encode_fp16(values[indices]) + packed.tobytes()


def decode_topk(data, count):
    kept, out = int.from_bytes(data[:4], "little"), np.zeros(count, F32)
    if kept:
        low_bits, _ = index_layout(count, kept)
        bits = np.unpackbits(np.frombuffer(data[6 + 2 * kept :], np.uint8), bitorder="little")
        low = bits[: kept * low_bits].reshape(kept, low_bits) @ 2 ** np.arange(low_bits)
        high = np.flatnonzero(bits[kept * low_bits :]) - np.arange(kept)
        out[(high << low_bits) + low] = decode_fp16(data[4:], kept)
    return out


def mix(word):
    word %= 2**32
    word = (word ^ word >> 16) * 0x85EBCA6B % 2**32
    word = (word ^ word >> 13) * 0xC2B2AE35 % 2**32
    return word ^ word >> 16


def key_and_signs(seed, block):
    key = mix(mix(mix(seed) + (seed >> 32)) + block)
    words = np.array([mix(key + lane * 0x9E3779B9) for lane in range(1, 9)])
    return key, (1 - 2 * (words[POSITION % 8] >> POSITION // 8 & 1)).astype(F32)


def pack(codes, bits):
    fields = codes.astype(int).reshape(-1, 16 * bits)
    return (fields << np.arange(0, 16, bits)[:, None]).sum(axis=0).astype(np.uint16).tobytes()


def unpack(data, bits):
    return (np.frombuffer(data, np.uint16) >> np.arange(0, 16, bits)[:, None]).ravel() % 2**bits


def butterflies(block):
    for stage in range(8):
        low, high = block.reshape(-1, 2, 2**stage).swapaxes(0, 1)
        block = np.stack([low + high, low - high], axis=1).ravel()
    return block


def total(block):
    """A float32 sum in the kernel's order, so that even the encoded bytes can be compared."""
    lanes = sum(block.reshape(16, 16))
    while len(lanes) > 1:
        lanes = sum(lanes.reshape(2, -1))
    return lanes[0]


def quantise(block, key, signs, bits):
    unit = F32(2.0 ** np.clip(np.frexp(np.abs(block).max())[1] - 1, -126, 126))
    rotated = butterflies(block * signs / unit)
    mean_square = total(rotated * rotated) / F32(256)
    ranks = np.searchsorted(np.sqrt(mean_square) * F32(THRESHOLDS[bits]), np.abs(rotated))
    scale = mean_square / total(np.abs(rotated) * F32(LEVELS[bits])[ranks]) * unit
    return (int(scale.view(np.int32)) + key % 2**16) >> 16, 2 * ranks + np.signbit(rotated)


def zero_map(zero):
    positions, edges = np.flatnonzero(zero), np.flatnonzero(np.diff(zero, prepend=False))
    forms = [b"\0" + pack(~zero, 1)]
    forms += [
        bytes([form + len(listed), *listed])
        for form, listed in ((128, edges), (0, positions))
        if len(listed) < 32
    ]
    return min(forms, key=len)


def encode_rotated(values, seed, bits):
    records = []
    for number, block in enumerate(blocks_of(values)):
        scale, codes = quantise(block, *key_and_signs(seed, number), bits) if block.any() else (0, None)
        if not scale:
            records.append(None)
        elif block.all():
            records.append(np.uint16(scale).tobytes() + pack(codes, bits))
        else:
            records.append(np.uint16(scale | 0x8000).tobytes() + pack(codes, bits) + zero_map(block == 0))
    data = seed.to_bytes(8, "little")
    for is_run, group in itertools.groupby(records, lambda record: record is None):
        group = list(group)
        if is_run:
            group = [bytes([0, 0, min(left, 256) - 1]) for left in range(len(group), 0, -256)]
        data += b"".join(group)
    return data


def decode_rotated(data, count, bits):
    stream = iter(data)

    def take(length):
        return bytes(itertools.islice(stream, length))

    seed, out = int.from_bytes(take(8), "little"), []
    while header := take(2):
        header = int.from_bytes(header, "little")
        if header == 0:
            out += [np.zeros(256, F32)] * (next(stream) + 1)
            continue
        codes = unpack(take(32 * bits), bits)
        sums = HADAMARD @ (np.array(LEVELS[bits])[codes // 2] * (1 - 2 * (codes % 2)))
        if header & 0x8000:
            form = next(stream)
            if form == 0:
                sums *= unpack(take(32), 1)
            else:
                listed = np.isin(POSITION, list(take(form % 128)))
                sums[np.cumsum(listed) % 2 == 1 if form > 128 else listed] = 0
        scale = np.uint32(header % 0x8000 << 16).view(F32)
        out.append(sums.astype(F32) * key_and_signs(seed, len(out))[1] * scale)
    return np.array(out, F32).ravel()[:count]
