"""Every ordinary message form, through the bag reader's libraries and through the nodes'."""

import struct
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from recordings import START_NS, compressed, head

from lifelong_depth_ros.errors import DepthError
from lifelong_depth_ros.nodes import conversions
from lifelong_depth_ros.sensors import messages
from lifelong_depth_ros.sensors.clouds import decode_cloud, decode_scan
from lifelong_depth_ros.sensors.depth_images import decode_depth
from lifelong_depth_ros.sensors.images import decode_image
from lifelong_depth_ros.sensors.rig import Rig
from lifelong_depth_ros.settings import CameraSettings
from lifelong_depth_ros.sources import bag_source, bags

HEIGHT, WIDTH = 32, 48
ROWS, COLUMNS = np.mgrid[:HEIGHT, :WIDTH]
RGB = np.dstack([230 - 2 * COLUMNS, 90 + 2 * ROWS, 20 + COLUMNS]).astype(np.uint8)
GREY = RGB[..., 0].copy()
OPAQUE = np.full((HEIGHT, WIDTH), 255, np.uint8)


@pytest.fixture(params=["bag", "node"])
def end(request):
    if request.param == "bag":
        return SimpleNamespace(make=bags.make, decoders=bag_source.DECODERS)
    return SimpleNamespace(make=conversions.make, decoders=conversions.DECODERS)


def raw(end, pixels, encoding, padding=0, big_endian=False):
    pixels = pixels.astype(pixels.dtype.newbyteorder(">" if big_endian else "<"), order="C")
    rows = np.pad(pixels.reshape(len(pixels), -1).view(np.uint8), ((0, 0), (0, padding)))
    message = messages.image(end.make, head(make=end.make), rows, encoding)
    message.height, message.width, message.is_bigendian = HEIGHT, WIDTH, int(big_endian)
    return message


def mosaic(order):
    pattern = np.array(["rgb".index(colour) for colour in order]).reshape(2, 2)
    return RGB[ROWS, COLUMNS, pattern[ROWS % 2, COLUMNS % 2]]


def yuv(order):
    planes = cv2.cvtColor(RGB, cv2.COLOR_RGB2YUV_I420)
    y, (u, v) = planes[:HEIGHT], planes[HEIGHT:].reshape(2, HEIGHT // 2, WIDTH // 2)
    chroma = np.dstack([v, u] if order == "nv21" else [u, v]).reshape(HEIGHT // 2, WIDTH)
    if order.startswith("nv"):
        return np.vstack([y, chroma])
    return np.dstack([y, chroma.repeat(2, 0)][:: 1 if order == "yuyv" else -1])


COLOUR_FORMS = [
    ("rgb8", RGB),
    ("bgr8", RGB[..., ::-1]),
    ("rgba8", np.dstack([RGB, OPAQUE])),
    ("bgra8", np.dstack([RGB[..., ::-1], 0 * OPAQUE])),
    ("rgb16", RGB.astype("u2") * 257),
    ("bgr16", RGB[..., ::-1].astype("u2") * 16),
    ("rgba16", np.dstack([RGB.astype("u2") * 16, OPAQUE.astype("u2") * 257])),
    *((name, yuv("yuyv")) for name in ("yuyv", "yuv422_yuy2")),
    *((name, yuv("uyvy")) for name in ("uyvy", "yuv422")),
    *((name, yuv(name)) for name in ("nv12", "nv21")),
    *((f"bayer_{order}8", mosaic(order)) for order in ("rggb", "bggr", "gbrg", "grbg")),
    ("bayer_rggb16", mosaic("rggb").astype("u2") * 4),
]


@pytest.mark.parametrize(("padding", "big_endian"), [(0, False), (7, True)])
@pytest.mark.parametrize(
    ("encoding", "pixels"), COLOUR_FORMS, ids=[form[0] for form in COLOUR_FORMS]
)
def test_colour_encodings(end, encoding, pixels, padding, big_endian):
    image = decode_image(
        raw(end, pixels, encoding, padding, big_endian), end.decoders.convert_image
    )
    assert image.dtype == np.uint8
    assert np.abs(image.astype(int) - RGB)[1:-1, 1:-1].max() <= 4


@pytest.mark.parametrize(
    ("encoding", "scale"),
    [("mono8", np.uint8(1)), ("8UC1", np.uint8(1)), ("mono16", np.uint16(257))],
)
def test_grey_encodings(end, encoding, scale):
    image = decode_image(
        raw(end, GREY.astype(scale.dtype) * scale, encoding, 3), end.decoders.convert_image
    )
    assert np.array_equal(image, np.dstack([GREY] * 3))


@pytest.mark.parametrize(
    ("text", "suffix", "picture"),
    [
        *((text, ".jpg", RGB[..., ::-1]) for text in ("rgb8; jpeg compressed bgr8", "jpeg", "")),
        ("bgra8; png compressed bgra8", ".png", np.dstack([RGB[..., ::-1], OPAQUE])),
        ("bayer_gbrg8; png compressed ", ".png", mosaic("gbrg")),
    ],
)
def test_compressed_images(end, text, suffix, picture):
    image = decode_image(
        compressed(picture, text, suffix, make=end.make), end.decoders.convert_image
    )
    assert np.abs(image.astype(int) - RGB).mean() < 2


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"encoding": "8UC3"}, "8UC3"),
        ({"encoding": "plaid"}, "plaid"),
        ({"height": 64}, "Malformed"),
        ({"step": 10}, "Malformed"),
        ({"width": 0}, "at least"),
        ({"width": 9000, "height": 9000}, "limit"),
    ],
)
def test_bad_images_name_the_cause(end, change, words):
    message = raw(end, RGB, "rgb8")
    for name, value in change.items():
        setattr(message, name, value)
    with pytest.raises(DepthError, match=words):
        decode_image(message, end.decoders.convert_image)


def test_a_compressed_image_of_noise_is_refused(end):
    with pytest.raises(DepthError, match="not a readable"):
        decode_image(
            compressed(RGB, "png", prefix=b"junk", make=end.make), end.decoders.convert_image
        )


METRES = (1 + COLUMNS / 16 + ROWS / 50).astype(np.float32) * (COLUMNS % 7 > 1)
MILLIMETRES = np.rint(METRES * 1000).astype(np.uint16)


def rvl(values):
    numbers, flat, index, previous = [], values.ravel().tolist(), 0, 0
    while index < len(flat):
        zeros = next((i for i, v in enumerate(flat[index:]) if v), len(flat) - index)
        index += zeros
        count = next((i for i, v in enumerate(flat[index:]) if not v), len(flat) - index)
        numbers += [zeros, count]
        for value in flat[index : index + count]:
            numbers.append(
                2 * (value - previous) if value >= previous else 2 * (previous - value) - 1
            )
            previous = value
        index += count
    digits = ""
    for number in numbers:
        groups = [int(digit) for digit in reversed(f"{number:o}")]
        digits += "".join(f"{group + 8:x}" for group in groups[:-1]) + str(groups[-1])
    words = [int(digits[i : i + 8].ljust(8, "0"), 16) for i in range(0, len(digits), 8)]
    return struct.pack(f"<{2 + len(words)}I", WIDTH, HEIGHT, *words)


def test_depth_forms_give_the_same_metres(end):
    scale, offset = 100.0 * 101, 1 - 100.0 * 101 / 10
    inverse = np.rint(np.where(METRES > 0, scale / METRES.clip(0.1) + offset, 0)).astype(np.uint16)
    header, runs = (
        struct.pack("<iff", 0, scale, offset),
        np.frombuffer(bytes(12) + rvl(MILLIMETRES), np.uint8),
    )
    forms = [
        raw(end, MILLIMETRES, "16UC1"),
        raw(end, MILLIMETRES, "mono16", padding=5, big_endian=True),
        raw(end, np.where(METRES > 0, MILLIMETRES, np.uint16(65535)), "16UC1"),
        *(
            raw(end, np.where(METRES > 0, METRES, np.float32(hole)), "32FC1")
            for hole in (0, np.nan, np.inf, -np.inf)
        ),
        compressed(MILLIMETRES, "16UC1; compressedDepth", prefix=b"\xff" * 12, make=end.make),
        compressed(MILLIMETRES, "16UC1; png compressed ", make=end.make),
        compressed(inverse, "32FC1; compressedDepth png", prefix=header, make=end.make),
        end.make(
            messages.COMPRESSED_IMAGE,
            header=head(make=end.make),
            format="16UC1; compressedDepth rvl",
            data=runs,
        ),
    ]
    for message in forms:
        assert np.allclose(decode_depth(message), METRES, atol=0.002)


def test_depth_that_went_through_jpeg_is_refused(end):
    with pytest.raises(DepthError, match="destroyed the depth"):
        decode_depth(compressed(GREY, "16UC1; jpeg compressed", ".jpg", make=end.make))


POINTS = np.random.default_rng(0).uniform(1, 9, (24, 3)).astype(np.float32)
TIMES = np.linspace(0, 0.1, 24)
LIDARS = {  # point_step, the time field, its values, the true times, and a missing return
    "velodyne": (22, ("time", "f4", 18), TIMES - 0.1, TIMES - 0.1, np.nan),
    "ouster": (48, ("t", "u4", 20), TIMES * 1e9, TIMES, 0),
    "livox": (26, ("timestamp", "f8", 18), START_NS + TIMES * 1e9, TIMES, 0),
    "hesai": (26, ("timestamp", "f8", 18), START_NS / 1e9 + TIMES, TIMES, np.nan),
    "own clock": (26, ("timestamp", "f8", 18), 4000 + TIMES, 0 * TIMES, np.nan),
}


def lidar_cloud(end, name, row_padding=0):
    step, (field, kind, offset), values, _, missing = LIDARS[name]
    layout = {
        "names": [*"xyz", field],
        "formats": ["f4"] * 3 + [kind],
        "offsets": [0, 4, 8, offset],
    }
    points = np.zeros(24, np.dtype({**layout, "itemsize": step}))
    points["x"], points["y"], points["z"] = np.vstack([[missing] * 3, POINTS[1:]]).T
    points[field] = values
    cloud = messages.cloud(end.make, head(make=end.make), points)
    rows = np.pad(points.view(np.uint8).reshape(4, -1), ((0, 0), (0, row_padding)))
    cloud.data = messages.image(end.make, cloud.header, rows, "").data
    cloud.height, cloud.width, cloud.row_step = 4, 6, rows.shape[1]
    return cloud


@pytest.mark.parametrize("row_padding", [0, 10])
@pytest.mark.parametrize("name", LIDARS)
def test_lidar_clouds(end, name, row_padding):
    sweep = decode_cloud(lidar_cloud(end, name, row_padding), end.decoders.read_points)
    assert np.array_equal(sweep.points, POINTS[1:])
    assert np.allclose(sweep.times_s, LIDARS[name][3][1:], atol=1e-5)


@pytest.mark.parametrize(
    ("change", "words"),
    [({"height": 9}, "Malformed"), ({"width": 10**7}, "limit"), ({"fields": []}, "no x, y and z")],
)
def test_bad_clouds_name_the_cause(end, change, words):
    cloud = lidar_cloud(end, "velodyne")
    for name, value in change.items():
        setattr(cloud, name, value)
    with pytest.raises(DepthError, match=words):
        decode_cloud(cloud, end.decoders.read_points)


def test_a_scan_keeps_only_real_returns():
    ranges = [2.0, np.inf, np.nan, 0.0, 10.0, 3.0]
    scan = SimpleNamespace(
        ranges=ranges,
        range_min=0.1,
        range_max=10.0,
        angle_min=0.0,
        angle_increment=np.pi / 10,
        time_increment=0.01,
    )
    sweep = decode_scan(scan)
    assert np.allclose(sweep.points, [[2, 0, 0], [0, 3, 0]], atol=1e-6)
    assert np.allclose(sweep.times_s, [0, 0.05])


def test_a_16_bit_stream_keeps_its_brightness_in_the_dark_and_despite_hot_pixels(end):
    rig, greys = Rig(end.decoders, CameraSettings(), "/image"), []
    for level in (4000, 800, 800):
        pixels = np.full((24, 32), level, np.uint16)
        pixels[0, 0] = 65535 * (len(greys) == 2)
        greys.append(
            rig.decode(messages.image(end.make, head(make=end.make), pixels, "mono16"))[9, 9, 0]
        )
    assert greys == [250, 50, 50]


def test_a_picture_labelled_as_rvl_is_called_mislabelled():
    message = compressed(np.zeros((24, 32), "u1"), "16UC1; compressedDepth rvl", ".jpg")
    with pytest.raises(DepthError, match="not the RVL"):
        decode_depth(message)
