"""Depth messages to metres, with 0 where there is no measurement."""

import struct

import numpy as np

from lifelong_depth_ros.arrays import Array, Message
from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.sensors.images import decode_picture, is_compressed, pixel_rows
from lifelong_depth_ros.sensors.limits import check_image_size

DEPTH_TYPES = {"16UC1": "u2", "mono16": "u2", "32FC1": "f4", "64FC1": "f8"}
HEADER_BYTES = 12


def depth_encoding(message: Message) -> str:
    encoding: str = message.format if is_compressed(message) else message.encoding
    return encoding.partition(";")[0].strip()


def to_metres(values: Array, unit_m: float) -> Array:
    metres = values.astype(np.float32) * np.float32(unit_m)
    # Drivers saturate 16 bits for "too far".
    too_far = values == 65535 if values.dtype == np.uint16 else np.isinf(metres)
    metres[~(metres > 0) | too_far] = 0
    return metres


def decode_depth(message: Message) -> Array:
    """Integers are millimetres and floats are metres (REP 118)."""
    encoding = depth_encoding(message)
    if is_compressed(message):
        values = _decompress(message, encoding)
    elif encoding in DEPTH_TYPES:
        values = pixel_rows(message, DEPTH_TYPES[encoding], message.width)
    else:
        raise DepthError(f"{encoding!r} is not a depth encoding. Use 16UC1, mono16 or 32FC1.")
    return to_metres(values, 0.001 if values.dtype == np.uint16 else 1.0)


def _decompress(message: Message, encoding: str) -> Array:
    data = bytes(message.data)
    payload = data[HEADER_BYTES:] if "compressedDepth" in message.format else data
    rvl = message.format.endswith("rvl")
    values = _decode_rvl(payload) if rvl else decode_picture(payload, "The compressed depth image")
    if values.dtype != np.uint16 or values.ndim != 2:
        raise DepthError(
            f"Compression as {message.format!r} has destroyed the depth. Use the raw or the "
            "compressedDepth topic."
        )
    if encoding != "32FC1":
        return values
    scale, offset = struct.unpack_from("<ff", data, 4)
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(values > 0, scale / (values.astype(np.float32) - offset), 0)


def _decode_rvl(payload: bytes) -> Array:
    """Run lengths and zigzag differences, in variable-length numbers of 3-bit groups."""
    try:
        width, height = struct.unpack_from("<II", payload)
        check_image_size(width, height)
        words = np.frombuffer(payload, "<u4", (len(payload) - 8) // 4, 8)
        nibbles = (words[:, None] >> np.arange(28, -1, -4)).ravel() & 15
        ends = np.flatnonzero(nibbles < 8)
        starts = np.r_[0, ends[:-1] + 1]
        place = np.arange(ends[-1] + 1) - np.repeat(starts, ends - starts + 1)
        numbers = np.add.reduceat((nibbles[: ends[-1] + 1] & 7) << (3 * place), starts)
        filled, is_difference = np.zeros(width * height, bool), np.zeros(len(numbers), bool)
        pixel = index = 0
        while pixel < len(filled):
            zeros, count = numbers[index : index + 2].tolist()
            filled[pixel + zeros : pixel + zeros + count] = True
            is_difference[index + 2 : index + 2 + count] = True
            pixel, index = pixel + zeros + count, index + 2 + count
        zigzag = numbers[is_difference]
        values = np.zeros(width * height, np.uint16)
        values[filled] = np.cumsum((zigzag >> 1) ^ -(zigzag & 1))
    except (struct.error, ValueError, IndexError, DepthError) as error:
        raise DepthError(
            "The compressed depth image is damaged, or is not the RVL that its format says. Check "
            "what wrote it."
        ) from error
    return values.reshape(height, width)
