"""Validation and normalisation of images, so that every engine sees the same pixels."""

import warnings
from dataclasses import dataclass
from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

from tokenport.config.schema import Limits
from tokenport.errors import ApiError, over_limit
from tokenport.media.kinds import bad_media

_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_LOW_DETAIL_SIDE = 512
_ORIENTATION = 0x0112
warnings.simplefilter("ignore", Image.DecompressionBombWarning)


@dataclass(frozen=True, slots=True)
class InputImage:
    """A validated image from a request, upright and in RGB."""

    data: bytes
    content_type: str
    size: tuple[int, int]


def read_image(data: bytes, param: str, limits: Limits, is_low_detail: bool = False) -> InputImage:
    """Validate an image, and re-encode it unless it is an upright RGB PNG or JPEG that may stay."""
    try:
        image = Image.open(BytesIO(data), formats=_FORMATS)
        # The size comes from the header, so this runs before any pixel is decoded.
        if image.width * image.height > limits.max_image_pixels:
            raise _too_large(f"{image.width} x {image.height}", param, limits)
        if getattr(image, "is_animated", False) and image.format != "MPO":
            raise bad_media("image", param, "is animated; send one frame")
        image.load()
        is_plain = image.mode == "RGB" and not image.has_transparency_data
        if is_low_detail and max(image.size) > _LOW_DETAIL_SIDE:
            return _normalized(image, _LOW_DETAIL_SIDE)
        if is_plain and image.format in _FORMATS[:2] and image.getexif().get(_ORIENTATION, 1) == 1:
            return InputImage(data, f"image/{str(image.format).lower()}", image.size)
        return _normalized(image, max(image.size))
    except ApiError:
        raise
    except Image.DecompressionBombError:
        raise _too_large("hundreds of millions of", param, limits) from None
    except UnidentifiedImageError:
        raise bad_media("image", param, "is not a PNG, JPEG, WebP or GIF image") from None
    except Exception as error:
        # Pillow's decoders raise many kinds of exception.
        raise bad_media("image", param, f"is damaged: {error}") from None


def _normalized(image: Image.Image, side: int) -> InputImage:
    """Return the image as an upright RGB PNG, on white, that fits a square of this side."""
    upright = ImageOps.exif_transpose(image)
    if upright.mode.startswith("I"):
        # Scale 16-bit grey down, because a plain conversion would clip it to white.
        upright = upright.point(lambda value: value / 257).convert("L")
    upright = upright.convert("RGBA")
    flat, buffer = Image.new("RGB", upright.size, "white"), BytesIO()
    flat.paste(upright, mask=upright)
    flat.thumbnail((side, side), Image.Resampling.LANCZOS, reducing_gap=None)
    flat.save(buffer, "PNG", compress_level=1)
    return InputImage(buffer.getvalue(), "image/png", flat.size)


def _too_large(count: str, param: str, limits: Limits) -> ApiError:
    what = f"{param} has {count} pixels"
    return over_limit(what, "max_image_pixels", limits.max_image_pixels, param)
