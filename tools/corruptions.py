"""Simulated changes to a picture: those of a sound camera, and the faults of a broken one."""

import cv2
import numpy as np

from lifelong_depth_ros.arrays import Array

Random = np.random.Generator
COVERS = ("dark", "bright", "skin", "coloured", "blurred")


def _bytes(image: Array) -> Array:
    return np.ascontiguousarray(image.clip(0, 255), np.uint8)


def _noisy(image: Array, sigma: float, random: Random) -> Array:
    return _bytes(image + sigma * random.standard_normal(image.shape, np.float32))


def _blurred(image: Array, sigma: float) -> Array:
    return cv2.GaussianBlur(image, (0, 0), sigma * max(image.shape) / 320)


def dusk(image: Array, random: Random) -> Array:
    return _noisy(image * np.float32(random.uniform(0.1, 0.3)), random.uniform(1, 4), random)


def mono(image: Array, random: Random) -> Array:
    return cv2.cvtColor(cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def rolled(image: Array, random: Random) -> Array:
    height, width = image.shape[:2]
    angle = random.uniform(-50, 50)
    turn = cv2.getRotationMatrix2D((width / 2, height / 2), angle, 1 + abs(angle) / 60)
    return cv2.warpAffine(image, turn, (width, height), borderMode=cv2.BORDER_REFLECT)


def exposed(image: Array, random: Random) -> Array:
    """With another white balance, and shadows or highlights that clip."""
    gain = random.uniform(0.8, 2.0) * random.uniform(0.85, 1.15, 3)
    return _bytes((image - random.uniform(0, 60)) * gain)


def shaken(image: Array, random: Random) -> Array:
    return cv2.blur(image, (int(random.integers(1, 8)), int(random.integers(1, 4))))


def compressed(image: Array, random: Random) -> Array:
    quality = [cv2.IMWRITE_JPEG_QUALITY, int(random.integers(15, 60))]
    noisy = _noisy(image, random.uniform(0, 10), random)
    return np.asarray(cv2.imdecode(cv2.imencode(".jpg", noisy, quality)[1], cv2.IMREAD_COLOR))


def plain(image: Array, random: Random) -> Array:
    """Sharp edges around surfaces without texture, as a simulator draws them."""
    return cv2.medianBlur(image, 5) // 24 * 24


HARMLESS = (dusk, mono, rolled, exposed, shaken, compressed, plain)


def with_open_background(image: Array, depth: Array, random: Random) -> Array:
    """The farthest surfaces become a dark doorway, or a sky, which must not count as covers."""
    far = np.where(depth > 0, depth, np.inf) > np.quantile(depth, 0.8)
    colour = [(5, 5, 5), (255, 255, 255), (255, 255, 255), (150, 190, 250)][random.integers(4)]
    return np.where(far[..., None], np.array(colour, np.uint8), image)


def turned(image: Array, random: Random) -> Array:
    """Upside down, or sideways in a picture of the same shape."""
    height, width = image.shape[:2]
    if random.random() < 0.5:
        return cv2.flip(image, int(random.integers(-1, 1)))
    kept = round(height / random.uniform(1, 1.4)) if random.random() < 0.6 else width
    left = max(0, width - kept) // 2
    sideways = np.rot90(image[:, left : left + kept], int(random.choice([1, 3])))
    return cv2.resize(np.ascontiguousarray(sideways), (width, height))


def garbled(image: Array, random: Random) -> Array:
    """A negative, or pixels that were read with the wrong encoding or row length."""
    height, width = image.shape[:2]
    kind = random.integers(6)
    if kind == 0:
        return 255 - image
    if kind == 1:
        rows, columns = np.indices((height, width))
        mosaic = image[rows, columns, rows % 2 + columns % 2]
        wrong = (cv2.COLOR_BayerGB2RGB, cv2.COLOR_BayerGR2RGB)[random.integers(2)]
        return cv2.cvtColor(mosaic, wrong)
    if kind == 2:
        space = (cv2.COLOR_RGB2YUV, cv2.COLOR_RGB2HSV)[random.integers(2)]
        return np.ascontiguousarray(cv2.cvtColor(image, space)[..., random.permutation(3)])
    if kind == 3:
        yuv = cv2.cvtColor(image, cv2.COLOR_RGB2YUV)
        chroma = np.where(np.arange(width) % 2, yuv[..., 2], yuv[..., 1])
        packed = np.pad(np.dstack([yuv[..., 0], chroma]), [(0, 0), (0, width % 2), (0, 0)])
        return _bytes(cv2.cvtColor(packed, cv2.COLOR_YUV2RGB_UYVY)[:, :width])
    if kind == 4:
        return image * np.uint8(random.choice([2, 4, 16]))  # more than 8 bits, wrapped around
    step = 3 * width + int(random.choice([1, 2, 4, 6, 12, 32, 96]))
    return _bytes(np.resize(image, (height, step))[:, : 3 * width].reshape(height, width, 3))


def blurred(image: Array, random: Random) -> Array:
    if random.random() < 0.3:
        image = cv2.blur(image, (round(random.uniform(0.1, 0.2) * image.shape[1]), 3))
    else:
        image = _blurred(image, random.uniform(4, 12))
    return _noisy(image, random.uniform(0, 2), random)


def noisy(image: Array, random: Random) -> Array:
    if random.random() < 0.3:
        hit = random.random((*image.shape[:2], 1)) < random.uniform(0.2, 1)
        return np.where(hit, random.integers(0, 256, image.shape, np.uint8), image)
    return _noisy(image, random.uniform(50, 120), random)


def torn(image: Array, random: Random) -> Array:
    """Bands of rows are shifted, or the picture wraps around its edges."""
    height, width = image.shape[:2]
    if random.random() < 0.3:
        axis = int(random.integers(2))
        return np.roll(image, round(random.uniform(0.25, 0.75) * image.shape[axis]), axis)
    image = image.copy()
    for row in random.integers(height // 5, height * 4 // 5, random.integers(1, 6)):
        image[row:] = np.roll(image[row:], round(random.uniform(0.1, 0.9) * width), 1)
    return image


def covered(image: Array, random: Random, kind: str = "") -> tuple[Array, Array]:
    """The picture with something on the lens, and how opaque that is at each pixel."""
    height, width = image.shape[:2]
    y, x = np.indices((height, width), np.float32) / np.float32([height, width])[:, None, None]
    shape, kind = random.integers(3), kind or random.choice(COVERS)
    angle = random.integers(4) * np.pi / 2 if shape == 0 else random.uniform(0, 2 * np.pi)
    field = x * np.cos(angle) + y * np.sin(angle)
    if shape == 2:
        centre = 0.5 + random.uniform(0, 0.6) * np.array([np.cos(angle), np.sin(angle)])
        field = np.hypot((x - centre[0]) * random.uniform(0.5, 2), y - centre[1])
    opacity = (field < np.quantile(field[::4, ::4], random.uniform(0.06, 0.7))).astype(np.float32)
    opacity = _blurred(opacity, random.choice([0.1, 0.1, 2, 5, 10]))
    colours = {
        "dark": random.uniform(0, 30) * random.uniform(0.8, 1.2, 3),
        "bright": random.uniform(215, 280) * random.uniform(0.97, 1.03, 3),
        "skin": random.uniform(0.4, 1.1) * np.array([225, *random.uniform((70, 60), (180, 140))]),
        "coloured": random.uniform(30, 210) + random.uniform(-60, 60, 3) * random.integers(2),
    }
    if kind == "blurred":
        cover = _blurred(image, random.uniform(6, 16))
    else:
        shading = random.standard_normal((3, 4)) * random.choice([0, 0.05, 0.12])
        shading = cv2.resize(1 + shading, (width, height), interpolation=cv2.INTER_CUBIC)
        cover = shading[..., None] * colours[kind]
    cover = _noisy(cover, random.choice([0, 1, 2, 5]), random).astype(np.float32)
    return _bytes(image + opacity[..., None] * (cover - image)), opacity
