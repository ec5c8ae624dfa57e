"""A small picture of a whole image, turned as the models see it, on which a person can choose a region."""

from tripod.images.geometry import Framing
from tripod.images.pool import DecoderPool
from tripod.images.regions import IMAGE_SIZE, Region

LONGEST_SIDE = 448
MOST_BYTES = 3 * LONGEST_SIDE**2

# A decoder gives an image's upright size after the pixels of any regions, so this framing asks for little else.
_MEASURING = Framing(height=1, width=1, resize="squash", interpolation="nearest", regions=(Region(0, 0, 10**9, 10**9),))


async def thumbnail(decoders: DecoderPool, data: bytes) -> tuple[bytes, tuple[int, int]]:
    """Return a PNG of the upright image, shrunk to `LONGEST_SIDE`, and the upright image's own width and height."""
    width, height = IMAGE_SIZE.unpack((await decoders.decode(data, _MEASURING))[-IMAGE_SIZE.size :])
    scale = min(1, LONGEST_SIDE / max(width, height))
    framing = Framing(height=max(1, round(height * scale)), width=max(1, round(width * scale)), resize="squash")
    return await decoders.to_png(await decoders.decode(data, framing), framing), (width, height)
