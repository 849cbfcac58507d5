"""Interlaced H.264 as camcorders store it, with a packet for each field. No encoder here does."""

import io
from fractions import Fraction

import av


def fixed(bits, value):
    return f"{value:0{bits}b}"


def golomb(*values):
    return "".join(fixed(2 * (value + 1).bit_length() - 1, value + 1) for value in values)


def whole_bytes(bits):
    return bits + "0" * (-len(bits) % 8)


def unit(header, bits):
    bits, escaped = whole_bytes(bits + "1"), bytearray()
    for byte in int(bits, 2).to_bytes(len(bits) // 8):
        if escaped.endswith(b"\0\0") and byte < 4:
            escaped.append(3)
        escaped.append(byte)
    return bytes([0, 0, 0, 1, header]) + escaped


def field(frame, is_bottom):
    """Half of a flat 64 × 64 frame, in uncompressed blocks. Every tenth frame is a keyframe."""
    group, place = divmod(frame, 10)
    starts = not (place or is_bottom)
    bits = golomb(0, 7, 0) + fixed(8, place) + f"1{is_bottom}" + golomb(group) * starts
    bits += fixed(8, 2 * place + is_bottom) + "0" * (1 + starts) + golomb(0)
    for _ in range(8):
        bits = whole_bytes(bits + golomb(25)) + fixed(8, 20 + 5 * frame) * 256 + "10000000" * 128
    if not starts:
        return unit(0x61, bits)
    timing = "100001" + fixed(32, 1) + fixed(32, 50) + "10000"
    sequence = fixed(24, 0x4D001E) + golomb(0, 4, 0, 4, 1) + "0" + golomb(3, 1) + "0010" + timing
    picture = golomb(0, 0) + "00" + (golomb(0, 0, 0) + "000") * 2
    return unit(0x67, sequence) + unit(0x68, picture) + unit(0x65, bits)


def write_fields(path, frames):
    raw = io.BytesIO(b"".join(field(*divmod(number, 2)) for number in range(2 * frames)))
    with av.open(raw, format="h264") as source, av.open(path, "w", format="mpegts") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        for number, packet in enumerate(each for each in source.demux() if each.size):
            packet.stream, packet.time_base = stream, Fraction(1, 50)
            packet.pts, packet.dts, packet.duration = number, number, 1
            target.mux(packet)
    return path
