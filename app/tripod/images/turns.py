"""Divides the frames of one file into turns at the decoders, so that other requests' images are decoded in between."""

from collections.abc import Iterator
from typing import NamedTuple

from tripod.images.regions import Region, leading
from tripod.images.sampling import Frame, Survey

TURN_BYTES = 32 << 20
"""The most resized pixels that a turn gives, unless one frame alone gives more."""

# Work is counted in a photo's pixels. A decoder does the usual amount in about a second.
_USUAL_WORK, _MOST_WORK = 100_000_000, 500_000_000
# However small a frame is, its results take memory until the turn ends.
_USUAL_FRAMES = 500


class Turn(NamedTuple):
    """One call to a decoder. It gives these `regions` of each frame, or else the frame's tiles, or else the whole."""

    frames: tuple[Frame, ...]
    regions: tuple[Region, ...]

    @property
    def parts(self) -> int:
        return sum(len(self.regions) or frame.tiles for frame in self.frames)


def turns(survey: Survey, regions: tuple[Region, ...], part_bytes: int) -> Iterator[Turn]:
    """Yield the turns for a file's wanted frames, in order. `part_bytes` is the size of the model's input.

    A decoder keeps nothing between turns, so each turn starts decoding at a keyframe. Turns therefore end before a
    keyframe where they can. One that must start far from its keyframe may do as much work again as getting there took,
    or a video with few keyframes would be decoded over and over.
    """
    frames: list[Frame] = []
    work = most_work = 0.0
    size_bytes = 0
    for frame in survey.frames():
        cutting = sum(min(each.width * each.height, frame.pixels) for each in regions) or frame.pixels
        own_bytes, step = (len(regions) or frame.tiles) * part_bytes, frame.pixels * survey.cost
        if frames:
            is_enough = work >= _USUAL_WORK or 2 * size_bytes >= TURN_BYTES or len(frames) >= _USUAL_FRAMES
            is_good_end = is_enough and frame.start > frames[-1].number
            work += (frame.number - max(frames[-1].number, frame.start - 1)) * step + cutting
            size_bytes += own_bytes
            if not is_good_end and work <= most_work and size_bytes <= TURN_BYTES:
                frames.append(frame)
                continue
            yield Turn(tuple(frames), regions)
        lead_in = (frame.number - frame.start + 1) * step
        frames, work, size_bytes, most_work = [frame], lead_in + cutting, own_bytes, max(_MOST_WORK, 2 * lead_in)
        if len(leading(regions, frame.pixels)) < len(regions):
            frames, left = [], regions
            while some := leading(left, frame.pixels):
                yield Turn((frame,), some)
                left = left[len(some) :]
    if frames:
        yield Turn(tuple(frames), regions)
