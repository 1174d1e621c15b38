"""The input tokens that each provider bills for an image."""

import base64
import io
import math

lazy from PIL import Image

from runtime.simulator.errors import require
from runtime.simulator.models import Model
from runtime.simulator.prompt import IMAGE_TOKENS, ParsedPrompt

# The simulator downloads nothing, so a linked or unreadable image is taken to be a 12-megapixel photograph.
_ASSUMED_SIZE = (4000, 3000)


def add_image(prompt: ParsedPrompt, role: str, source: object, url: object, detail: object = None) -> None:
    prompt.add_attachment(role, source)
    prompt.blocks[-1].end_token += count_image_tokens(prompt.model, *_read_size(str(url)), detail) - IMAGE_TOKENS


def _read_size(url: str) -> tuple[int, int]:
    try:
        with Image.open(io.BytesIO(base64.b64decode(url.partition(";base64,")[2]))) as image:
            return image.size
    except ValueError, OSError, Image.DecompressionBombError:
        return _ASSUMED_SIZE


def count_image_tokens(model: Model, width: int, height: int, detail: object) -> int:
    def count_patches(pixels: int) -> int:
        return math.ceil(width / pixels) * math.ceil(height / pixels)

    match model.provider:
        case "openai" if model.efforts:
            patches = min(count_patches(32), {"low": 256, "high": 2500}.get(str(detail), math.inf))
            require(patches <= 30_000, "The image exceeds the limit of 30000 patches.", "image_too_large")
            return math.ceil(patches * 1.2)
        case "openai":
            return 85 + 170 * min(count_patches(512), 8)
        case "anthropic":
            return min(count_patches(28), 4784)
        case "moonshot":
            return min(count_patches(28), 16_817)
        case "xai":
            return 256 * (1 + min(count_patches(448), 6))
        case "gemini":
            return 1120
    return IMAGE_TOKENS
