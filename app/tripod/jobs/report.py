"""Writes the HTML file of `--report`, with thumbnails that the decoder processes make."""

import base64
import io
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tripod.config import Settings
from tripod.errors import RequestError, UserError
from tripod.evaluation.confusion import NONE_OF_THESE
from tripod.evaluation.report import MARK, MOST_PICTURES, Page, Picture, render
from tripod.images.geometry import Framing
from tripod.inference.decoders import pool_for
from tripod.inference.request import Unreadable, Upload
from tripod.inference.stream import in_order
from tripod.jobs.output_files import replacing

log = logging.getLogger(__name__)

_THUMBNAIL = Framing(height=160, width=160, resize="pad")
_JPEG_QUALITY = 70


def check_report(path: Path | None) -> None:
    """Raise `UserError` unless a report can be written there, replacing at most a report. Call it before long work."""
    if path is None:
        return
    if path.suffix.lower() not in (".html", ".htm") or path.is_dir():
        raise UserError(f"--report is {path}; give a file whose name ends in .html")
    if not os.access(path.absolute().parent, os.W_OK):
        raise UserError(f"cannot write {path}; make its folder, or choose another with --report")
    try:
        with path.open("rb") as file:
            start = file.read(1024)
    except FileNotFoundError:
        return
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; give --report another name") from error
    if start and MARK.encode() not in start:
        raise UserError(f"{path} exists, and is not a report of Tripod's; move it away, or give --report another name")


async def write_report(settings: Settings, path: Path, page: Page) -> None:
    html = render(page, await _thumbnails(settings, [Path(each.name) for each in page.pictures[:MOST_PICTURES]]))
    with replacing(path) as new:
        new.write_text(html, encoding="utf-8")
    log.info("Wrote the report to %s", path)


def answer_text(label: str, score: float) -> str:
    return label if label == NONE_OF_THESE else f"{label} ({score:.3g})"


def pictures_of(mistakes: Sequence[Mapping[str, Any]]) -> list[Picture]:
    """Return the pictures for the rows that `confusion.mistakes` gives."""
    return [
        Picture(
            name=row["name"], facts=[("Class", row["actual"]), ("Answer", answer_text(row["predicted"], row["score"]))]
        )
        for row in mistakes
    ]


async def _thumbnails(settings: Settings, paths: Sequence[Path]) -> list[str | None]:
    """Return a base64 JPEG of each whole image, or None if the image can no longer be decoded."""
    from PIL import Image

    if not paths:
        return []
    decoders = pool_for(settings)

    async def thumbnail(file: Upload) -> str | None:
        if isinstance(file, Unreadable):
            return None
        try:
            pixels = bytes(await decoders.decode(file.data, _THUMBNAIL))
        except RequestError:
            return None
        jpeg = io.BytesIO()
        Image.frombytes("RGB", (_THUMBNAIL.width, _THUMBNAIL.height), pixels).save(jpeg, "JPEG", quality=_JPEG_QUALITY)
        return base64.b64encode(jpeg.getvalue()).decode()

    try:
        await decoders.start()
        return [each async for each in in_order(paths, thumbnail, 2 * decoders.size, settings.max_body)]
    finally:
        await decoders.stop()
