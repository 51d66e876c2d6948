"""Sizes beyond any real sensor's, refused before memory is spent on them."""

from lifelong_depth_ros.errors import DepthError

MIN_IMAGE_SIDE = 16
MAX_IMAGE_SIDE = 16_384
MAX_IMAGE_PIXELS = 64_000_000
MAX_CLOUD_POINTS = 10_000_000
MAX_FILE_BYTES = 1 << 30


def check_image_size(width: int, height: int) -> None:
    if min(width, height) < MIN_IMAGE_SIDE:
        raise DepthError(
            f"The image is {width}×{height}; each side needs at least {MIN_IMAGE_SIDE} pixels."
        )
    if max(width, height) > MAX_IMAGE_SIDE or width * height > MAX_IMAGE_PIXELS:
        raise DepthError(
            f"The image is {width}×{height}; the limit is {MAX_IMAGE_PIXELS // 10**6} megapixels "
            f"and {MAX_IMAGE_SIDE} pixels a side. Lower the camera's resolution."
        )


def check_file_size(name: object, size: int, limit: int = MAX_FILE_BYTES) -> None:
    if size > limit:
        raise DepthError(f"{name} has {size >> 20} MiB; the limit is {limit >> 20} MiB.")
