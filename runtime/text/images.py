"""The pixel size of an inline image, read from its header."""

import base64
import io

lazy from PIL import Image

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
# About 190 KB of the file. A multiple of 4, so that the prefix is valid base64.
_HEADER_CHARACTERS = 256 * 1024


def read_image_size(url: str) -> tuple[int, int] | None:
    """Return the width and height, or None unless `url` is a `data:` URL whose header gives them."""
    if not url.startswith("data:"):
        return None
    start = url.find(",") + 1
    try:
        header = base64.b64decode(url[start : start + _HEADER_CHARACTERS])
        with Image.open(io.BytesIO(header), formats=_FORMATS) as image:
            return image.size
    except ValueError, OSError, Image.DecompressionBombError:
        return None
