"""Which part of an image a model sees."""

import math
from dataclasses import dataclass

from tripod.images.regions import Region


# It goes to a decoder with every image, and a dataclass with slots is slow to pickle.
@dataclass(frozen=True, kw_only=True)
class Framing:
    """`round_offset` chooses between torchvision's centre crop, which rounds, and transformers', which rounds down."""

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
    """With these, each is framed in place of the whole image, and their pixels follow one another."""

    @property
    def size_bytes(self) -> int:
        return self.height * self.width * self.channels

    @property
    def pads(self) -> bool:
        return self.resize == "pad" or self.crop_fraction > 1

    def scaled_size(self, width: int, height: int) -> tuple[int, int]:
        """What the training libraries resize the whole image to before they crop, in their own integer arithmetic."""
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
        """The least that the whole image may be shrunk to, without losing detail that the model would see."""
        sizes = []
        for left, top, right, bottom in filter(None, (region.within(width, height) for region in self.regions)):
            across, down = self.scaled_size(right - left, bottom - top)
            sizes.append((math.ceil(across * width / (right - left)), math.ceil(down * height / (bottom - top))))
        return (max(x for x, _ in sizes), max(y for _, y in sizes)) if sizes else self.scaled_size(width, height)

    def box(self, width: int, height: int) -> tuple[float, float, float, float]:
        """The kept region as fractions of the image: left, top, right, bottom. Only it is ever resized."""
        scaled_width, scaled_height = self.scaled_size(width, height)
        whole = round if self.round_offset else math.floor
        left, top = whole((scaled_width - self.width) / 2), whole((scaled_height - self.height) / 2)
        return (
            left / scaled_width,
            top / scaled_height,
            (left + self.width) / scaled_width,
            (top + self.height) / scaled_height,
        )
