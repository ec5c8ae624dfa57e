"""Lists and decodes the frames of any file: a still image, pages, an animation or a video. Runs in the decoders."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress

from PIL import Image

from tripod.errors import RequestError
from tripod.images.decode import decode, framed, held_bytes_of, refusal
from tripod.images.formats import open_image
from tripod.images.geometry import Framing
from tripod.images.limits import DecodeLimits, NeedsMemory
from tripod.images.sampling import WHOLE, Frame, Sampling, Source, Survey, check_count, pack, tiles_in
from tripod.images.signatures import format_of, video_format_of

# A JPEG's further pictures are previews or gain maps, and not frames.
_WITH_FRAMES = ("GIF", "PNG", "WEBP", "AVIF", "HEIF")
# Each frame of an animation is drawn over the last, so all of them are decoded to reach the end.
_MOST_ANIMATION_PIXELS = 2_000_000_000
_MOST_ANIMATION_FRAMES = 100_000
# As browsers show a frame that states no duration.
_USUAL_MILLISECONDS = 100

Decoded = bytes | NeedsMemory | RequestError


def first_frame(data: bytes, framing: Framing, limits: DecodeLimits, granted_bytes: int) -> tuple[Decoded, bool]:
    """Decode an image or the first frame of any other file, and say whether the file has more frames."""
    kind = format_of(data)
    if kind or not video_format_of(data):
        outcome = decode(data, framing, limits, granted_bytes)
        return outcome, isinstance(outcome, bytes) and _has_more(data, kind)
    found = survey(data, WHOLE, None, limits, granted_bytes)
    if not isinstance(found, Survey):
        return found, False
    if found.held_bytes > granted_bytes:
        return NeedsMemory(found.held_bytes), False
    frames = decode_frames(data, [*found.frames()], framing, limits, granted_bytes)
    return frames[0] if isinstance(frames, list) else frames, found.has_more


def _has_more(data: bytes, kind: str | None) -> bool:
    with suppress(Exception):  # Damage behind the first frame does not spoil that frame.
        if kind == "TIFF":
            from tripod.images import tiff_pages

            return tiff_pages.has_several(data)
        # An animated PNG says so before its pixels, and looking is quicker than opening the file again.
        is_plain_png = kind == "PNG" and data.find(b"acTL", 0, data.find(b"IDAT")) < 0
        return kind in _WITH_FRAMES and not is_plain_png and _has_frames(open_image(data))
    return False


def survey(
    source: Source, sampling: Sampling, most: int | None, limits: DecodeLimits, granted_bytes: int
) -> Survey | NeedsMemory | RequestError:
    """List the frames that `sampling` asks for, of which there may be `most`, and check the file against the limits."""
    try:
        if not isinstance(source, bytes) or video_format_of(source):
            from tripod.images import video

            return video.survey(source, sampling, most, limits)
        if format_of(source) == "TIFF":
            from tripod.images import tiff_pages

            return tiff_pages.survey(source, sampling, most, limits)
        return _survey_image(open_image(source), sampling, most, limits, granted_bytes)
    except Exception as error:
        return refusal(error)


def _survey_image(
    image: Image.Image, sampling: Sampling, most: int | None, limits: DecodeLimits, granted_bytes: int
) -> Survey | NeedsMemory:
    limits.check_size(image.size)
    pixels, tiles = math.prod(image.size), tiles_in(sampling, image.size)
    has_more = _has_frames(image)
    if not (has_more and sampling.has_frames):
        first = image.tell()  # A HEIC file may name any of its images as the primary one.
        return Survey(packed=pack([Frame(first, math.nan, pixels, tiles, first)], most), has_more=has_more)
    count = getattr(image, "n_frames", 1)
    if image.format == "HEIF":
        sizes = (_moved(image, number, limits).size for number in range(count))
        pages = (Frame(n, math.nan, math.prod(each), tiles_in(sampling, each), n) for n, each in enumerate(sizes))
        return Survey(packed=pack(pages, most), has_more=True)
    if count > _MOST_ANIMATION_FRAMES or count * pixels > _MOST_ANIMATION_PIXELS:
        raise RequestError(
            "too_large",
            f"the animation has {count} frames of {image.width} x {image.height}, and the limits are "
            f"{_MOST_ANIMATION_FRAMES} frames and {_MOST_ANIMATION_PIXELS} pixels in all; convert it to a video",
        )
    if not sampling.every_seconds:
        check_count(count * tiles, most)
    if (held_bytes := _held_bytes(image, limits)) > granted_bytes:
        return NeedsMemory(held_bytes)
    times, damage = _times(image, count, limits)
    limits.check_duration(times[-1])
    frames = (Frame(number, times[number], pixels, tiles) for number in sampling.chosen(times))
    return Survey(packed=pack(frames, most), has_more=True, held_bytes=held_bytes, damage=damage)


def _has_frames(image: Image.Image) -> bool:
    return image.format in _WITH_FRAMES and getattr(image, "is_animated", False)


def _held_bytes(image: Image.Image, limits: DecodeLimits) -> int:
    """Return the memory that decoding the current frame takes. An animation also keeps the frame before."""
    held_bytes = held_bytes_of(image) * (1 if image.format == "HEIF" else 2)
    limits.check_memory(held_bytes, f"{image.width} x {image.height} {image.format}")
    return held_bytes


def _moved(image: Image.Image, number: int, limits: DecodeLimits) -> Image.Image:
    """Move to a frame, and check its size. A GIF grows if one of its frames lies outside it."""
    size = image.size
    image.seek(number)
    limits.check_size(image.size)
    if image.format != "HEIF" and math.prod(image.size) > 2 * math.prod(size):
        raise RequestError("damaged_image", f"frame {number} lies far outside the animation; save the file again")
    return image


def _times(image: Image.Image, count: int, limits: DecodeLimits) -> tuple[list[float], str | None]:
    """Return the time at which each frame appears, up to any damage, and a message about that damage.

    Pillow knows a frame's duration only once it has decoded the frame.
    """
    times: list[float] = []
    milliseconds = 0.0
    for number in range(count):
        try:
            _moved(image, number, limits).load()
        except (OSError, EOFError, SyntaxError, ValueError):
            if not times:
                raise
            return times, f"the animation is damaged or cut short from frame {number} on; copy it again"
        times.append(milliseconds / 1000)
        if number or not image.info.get("default_image"):  # That is a PNG's picture for viewers that cannot animate.
            milliseconds += image.info.get("duration") or _USUAL_MILLISECONDS
    return times, None


def decode_frames(
    source: Source, frames: Sequence[Frame], framing: Framing, limits: DecodeLimits, granted_bytes: int
) -> list[bytes | RequestError] | NeedsMemory:
    """Return what `decode` would for each of `frames`, if it were a file of its own."""
    found: list[bytes | RequestError] = []
    try:
        for outcome in _outcomes(source, frames, framing, limits, granted_bytes):
            if isinstance(outcome, NeedsMemory):
                return outcome
            found.append(outcome)
    except Exception as error:
        found += [refusal(error)] * (len(frames) - len(found))
    return found


def _outcomes(
    source: Source, frames: Sequence[Frame], framing: Framing, limits: DecodeLimits, granted_bytes: int
) -> Iterator[Decoded]:
    if not isinstance(source, bytes) or video_format_of(source):
        from tripod.images import video

        with closing(video.pictures(source, frames, limits)) as pictures:
            for frame, each in zip(frames, pictures, strict=True):
                yield each if isinstance(each, RequestError) else _framed(each, frame, framing)
    elif format_of(source) == "TIFF":
        from tripod.images import tiff_pages

        for frame in frames:
            yield decode(tiff_pages.starting_at(source, frame.address), framing, limits, granted_bytes)
    elif format_of(source) not in _WITH_FRAMES or not _has_frames(image := open_image(source)):
        yield decode(source, framing, limits, granted_bytes)
    else:
        for frame in frames:
            held_bytes = _held_bytes(_moved(image, frame.number, limits), limits)
            yield NeedsMemory(held_bytes) if held_bytes > granted_bytes else _framed(image, frame, framing)


def _framed(image: Image.Image, frame: Frame, framing: Framing) -> bytes | RequestError:
    if (
        framing.tiles and framing.tiles.number_in(*image.size) > frame.tiles
    ):  # The request's limits allowed for no more.
        return RequestError("bad_request", f"frame {frame.number} has another shape than the first; give tiles as 3x2")
    image.load()
    return framed(image, image.size, None, framing)
