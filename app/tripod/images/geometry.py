"""Works out which part of an image a model sees, and at what scale."""

import math
from dataclasses import dataclass

from tripod.images.regions import Region
from tripod.images.tiles import Tiles


# It goes to a decoder with every image, and a dataclass with slots is slow to pickle.
@dataclass(frozen=True, kw_only=True)
class Framing:
    """How an image is resized and cropped to a model's input.

    `round_offset` chooses between torchvision's centre crop, which rounds, and transformers', which rounds down.
    """

    height: int
    width: int
    channels: int = 3
    resize: str = "crop"
    crop_fraction: float = 1.0
    interpolation: str = "bicubic"
    round_offset: bool = True
    pad_colour: tuple[int, ...] = (255,)
    pad_last: bool = False
    """timm resizes and then pads, and taggers do it the other way round."""
    reduced_decode: bool = True
    regions: tuple[Region, ...] = ()
    """Regions to frame in place of the whole image. Their pixels follow one another."""
    tiles: Tiles | None = None
    """A grid of regions, which is laid out once the image's upright size is known."""

    def regions_in(self, width: int, height: int) -> tuple[Region, ...]:
        """Return the regions or tiles to frame in an upright image. There are none if the whole image is framed."""
        return self.tiles.regions(width, height) if self.tiles else self.regions

    @property
    def size_bytes(self) -> int:
        return self.height * self.width * self.channels

    @property
    def pads(self) -> bool:
        return self.resize == "pad" or self.crop_fraction > 1

    def scaled_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the size that the training libraries resize an image to before they crop, rounded as they do."""
        least_width, least_height = (math.floor(side / self.crop_fraction + 1e-6) for side in (self.width, self.height))
        if self.resize == "squash":
            return least_width, least_height
        if self.resize == "pad":
            ratio = max(width / least_width, height / least_height)
            return max(1, round(width / ratio)), max(1, round(height / ratio))
        if width * least_height <= height * least_width:
            return least_width, least_width * height // width
        return least_height * width // height, least_height

    def needed_size(self, width: int, height: int) -> tuple[int, int]:
        """Return the smallest size that the image may be shrunk to without losing detail that the model would see."""
        sizes = []
        boxes = (region.within(width, height) for region in self.regions_in(width, height))
        for left, top, right, bottom in filter(None, boxes):
            across, down = self.scaled_size(right - left, bottom - top)
            sizes.append((math.ceil(across * width / (right - left)), math.ceil(down * height / (bottom - top))))
        return (max(x for x, _ in sizes), max(y for _, y in sizes)) if sizes else self.scaled_size(width, height)

    def box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """Return the part that the crop keeps, as fractions of the image: left, top, right and bottom."""
        scaled_width, scaled_height = self.scaled_size(width, height)
        whole = round if self.round_offset else math.floor
        left, top = whole((scaled_width - self.width) / 2), whole((scaled_height - self.height) / 2)
        return (
            left / scaled_width,
            top / scaled_height,
            (left + self.width) / scaled_width,
            (top + self.height) / scaled_height,
        )
