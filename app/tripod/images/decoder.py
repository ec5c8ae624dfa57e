"""The object inside each decoder process, whose methods the pool calls."""

import io
import logging
import os
import time
import warnings
from collections.abc import Sequence

from PIL import Image, ImageFile

from tripod.errors import RequestError
from tripod.images import sequences
from tripod.images.decode import decode
from tripod.images.geometry import Framing
from tripod.images.limits import DecodeLimits, NeedsMemory
from tripod.images.overlay import overlaid
from tripod.images.sampling import FirstFrame, Frame, Sampling, Source, Survey
from tripod.processes.frames import bulk_result
from tripod.processes.system import wait_your_turn

_GOOD_TIME_SECONDS = 0.05
# Pillow hands pixels over in blocks, which it then joins. A usual model's input fits in one of these.
_BLOCK_BYTES = 256 << 10


class Decoder:
    """Turns files into a model's input. A call may use `granted_bytes` of memory, and asks if it needs more."""

    def __init__(self) -> None:
        warnings.simplefilter("ignore")  # Pillow warns about odd metadata, which is the sender's business.
        logging.disable(logging.ERROR)  # So does tifffile.
        ImageFile.MAXBLOCK = _BLOCK_BYTES
        wait_your_turn()

    def decode(
        self, images: Sequence[tuple[bytes, Framing, tuple[int, int] | None]], limits: DecodeLimits, granted_bytes: int
    ) -> list[memoryview | FirstFrame | NeedsMemory | RequestError]:
        """Return an outcome for the first image, and for as many more as are reached in good time.

        Pixels that have a slot, which is a file and an offset, are written there and not returned.
        """
        outcomes: list[memoryview | FirstFrame | NeedsMemory | RequestError] = []
        deadline = time.monotonic() + _GOOD_TIME_SECONDS
        for data, framing, slot in images:
            outcome, has_more = sequences.first_frame(data, framing, limits, granted_bytes)
            if isinstance(outcome, bytes):
                is_written = slot and os.pwrite(slot[0], outcome, slot[1]) == len(outcome)
                pixels = bulk_result(b"" if is_written else outcome)
                outcomes.append(FirstFrame(pixels) if has_more else pixels)
            else:
                outcomes.append(outcome)
            if time.monotonic() > deadline:
                break
        return outcomes

    def survey(
        self, source: Source, sampling: Sampling, most: int | None, limits: DecodeLimits, granted_bytes: int
    ) -> Survey | NeedsMemory | RequestError:
        return sequences.survey(source, sampling, most, limits, granted_bytes)

    def frames(
        self, source: Source, frames: Sequence[Frame], framing: Framing, limits: DecodeLimits, granted_bytes: int
    ) -> list[memoryview | RequestError] | NeedsMemory:
        found = sequences.decode_frames(source, frames, framing, limits, granted_bytes)
        if isinstance(found, NeedsMemory):
            return found
        return [bulk_result(each) if isinstance(each, bytes) else each for each in found]

    def to_png(self, pixels: bytes, framing: Framing, heat: list[list[float]] | None) -> bytes:
        file = io.BytesIO()
        image = Image.frombytes("L" if framing.channels == 1 else "RGB", (framing.width, framing.height), pixels)
        (overlaid(image, heat) if heat else image).save(file, "PNG", compress_level=1)
        return file.getvalue()

    def warm(self) -> None:
        """Decode a small JPEG through Pillow, so that no request waits for its imports."""
        Image.new("L", (16, 16)).save(file := io.BytesIO(), "JPEG")
        if isinstance(
            outcome := decode(file.getvalue(), Framing(height=8, width=8), DecodeLimits(), 1 << 20), Exception
        ):
            raise outcome
