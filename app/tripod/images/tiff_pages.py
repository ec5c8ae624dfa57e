"""Lists the pages of a TIFF, and makes any of them the first, which is the page that `decode` reads."""

import io
import math
import struct
from collections.abc import Iterator

import tifffile

from tripod.errors import RequestError
from tripod.images.limits import DecodeLimits
from tripod.images.sampling import Frame, Sampling, Survey, pack, tiles_in
from tripod.images.tiff import Tiff, channels_in_pages

MOST_PAGES = 100_000
# A page that is marked as one of these is a thumbnail, a level of a pyramid or a mask, and belongs to another page.
_REDUCED, _MASK = 1, 4
# More than the levels and masks that one page has.
_MOST_PAGES_TO_SECOND = 64
# Copying this many bytes of the file, which each page needs, takes as long as decoding a pixel.
_BYTES_PER_PIXEL = 16


def _formats(data: bytes) -> tuple[struct.Struct, struct.Struct, int]:
    """Return the formats of an offset and of a page's count of tags, and a tag's size. BigTIFF's are wider."""
    order, is_big = "<" if data.startswith(b"II") else ">", b"+" in data[2:4]
    return struct.Struct(order + "IQ"[is_big]), struct.Struct(order + "HQ"[is_big]), 20 if is_big else 12


def _offsets(data: bytes) -> Iterator[int]:
    """Yield the offset of each page's header. Raises `struct.error` or `ValueError` where the chain is broken.

    tifffile and Pillow would take a broken chain for the file's end.
    """
    pointer, count, tag_bytes = _formats(data)
    at, seen = pointer.size, set()
    while (offset := pointer.unpack_from(data, at)[0]) and offset not in seen:
        seen.add(offset)
        at = offset + count.size + tag_bytes * count.unpack_from(data, offset)[0]
        if at > len(data):
            raise ValueError("its header is cut short")
        yield offset


def _pages(data: bytes, most: int) -> Iterator[tifffile.TiffPage]:
    """Yield the pages that are pictures of their own. Raises `RequestError` if there are over `most` of any kind."""
    file = tifffile.TiffFile(io.BytesIO(data), is_lsm=False, is_scanimage=False)
    for index, offset in enumerate(_offsets(data)):
        if index >= most:
            raise RequestError("too_large", f"a TIFF may have {most} pages and this one has more; split it")
        file.filehandle.seek(offset)
        page = tifffile.TiffPage(file, index)
        if not (index and page.subfiletype & (_REDUCED | _MASK)):
            yield page


def has_several(data: bytes) -> bool:
    """Return whether a TIFF has a second page that can be read."""
    try:
        offsets = _offsets(data)
        if not (next(offsets) and next(offsets, None)):  # Most files end here, with no tag parsed.
            return False
        return any(page.index for page in _pages(data, _MOST_PAGES_TO_SECOND))
    except (RequestError, struct.error, ValueError, OverflowError):
        return False


def survey(data: bytes, sampling: Sampling, most: int | None, limits: DecodeLimits) -> Survey:
    """List the wanted pages from their headers, and check the limits."""
    count, damage = 0, None

    def frames() -> Iterator[Frame]:
        nonlocal count, damage
        try:
            for page in _pages(data, MOST_PAGES):
                if not count and page.samplesperpixel == 1 and channels_in_pages(page.description) > 1:
                    Tiff(data)  # It refuses the file, whose other pages would look like grey pictures.
                limits.check_size(size := (page.imagewidth, page.imagelength))
                if not all(size):
                    raise ValueError("a page has no size")
                work = max(math.prod(size), len(data) // _BYTES_PER_PIXEL)
                yield Frame(count, math.nan, work, tiles_in(sampling, size), count, page.offset)
                count += 1
                if not sampling.has_frames:
                    return
        except (struct.error, ValueError, OverflowError):
            if not count:
                raise
            damage = f"the TIFF is damaged or cut short after {count} pages; copy it again"

    if not (packed := pack(frames(), most)):
        raise RequestError("damaged_image", "the TIFF has no page; send it again")
    return Survey(packed=packed, has_more=count > 1 or has_several(data), damage=damage)


def starting_at(data: bytes, offset: int) -> bytes:
    """Return a TIFF whose first page is the one at `offset` in `data`."""
    pointer = _formats(data)[0]
    if pointer.unpack_from(data, pointer.size)[0] == offset:
        return data
    return b"".join((data[: pointer.size], pointer.pack(offset), memoryview(data)[2 * pointer.size :]))
