"""Prepares JPEGs for a device's own decoder, and checks that decoder against the CPU's."""

import io
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from PIL import ExifTags, Image

from tripod.images.decode import decode, orientation_of
from tripod.images.geometry import Framing
from tripod.images.jpeg import device_frame, plain_frame, without_exif
from tripod.images.limits import DecodeLimits
from tripod.worker.messages import Loaded
from tripod_backends import InferenceFailed, Jpeg, JpegGeometry, OutOfMemory, Session, Unavailable

_INTERPOLATIONS = ("bilinear", "bicubic")
# In levels of 255. Smoothing colour or not, as decoders differ in, stays within these; a shift by a pixel does not.
_MOST_MEAN_DIFFERENCE, _MOST_RARE_DIFFERENCE = 1.5, 8
_RARE_PERCENTILE = 99
# Width and height in the model's own, Pillow's number for the subsampling, and the EXIF orientation. Larger pictures
# would be decoded at reduced scale on the CPU, which is no fault of the device's.
_SAMPLES = [(2.6, 2.0, 2, 1), (1.6, 2.2, 0, 1), (2.4, 1.8, 1, 6)]


def described(data: bytes, framing: Framing) -> Jpeg | None:
    """Returns a JPEG with its geometry for the device's decoder, or None if its header cannot be read."""
    orientation = 1
    if not (frame := plain_frame(data)):
        try:
            frame, orientation = device_frame(data), orientation_of(Image.open(io.BytesIO(data), formats=["JPEG"]))
        except Exception:  # On damaged input Pillow raises nearly every built-in type.
            return None
        if not frame:
            return None
        data = without_exif(data)
    upright = (frame.height, frame.width) if orientation >= 5 else (frame.width, frame.height)
    (width, height), (left, top, _, _) = framing.scaled_size(*upright), framing.box(*upright)
    geometry = JpegGeometry(
        stored=(frame.height, frame.width),
        orientation=orientation,
        scaled=(height, width),
        corner=(round(top * height), round(left * width)),
        interpolation=framing.interpolation,
    )
    return Jpeg(data, geometry)


def checked(session: Session, loaded: Loaded, framing: Framing) -> Loaded:
    """Checks the device's JPEG decoder, and returns `loaded` with the decision to use it or not, and the reason."""
    works, why = _verdict(session, framing)
    note = f"decodes plain JPEGs on the device; {why}" if works else f"--decode device is off, because {why}"
    return replace(loaded, decodes_jpegs=works, notes=(*loaded.notes, note))


def _verdict(session: Session, framing: Framing) -> tuple[bool, str]:
    if (decoder := session.jpeg_decoder) is None:
        return False, "only cuda, and the cpu with --engine torch, can decode"
    if framing.channels != 3 or framing.interpolation not in _INTERPOLATIONS:
        return False, f"it is for colour models that resize with {' or '.join(_INTERPOLATIONS)} interpolation"
    if framing.pads:
        return False, "it does not pad"
    files = [sample_jpeg(int(x * framing.width), int(y * framing.height), *rest) for x, y, *rest in _SAMPLES]
    try:
        places, batch = decoder.decode([jpeg for data in files if (jpeg := described(data, framing))])
        if len(places) < len(files):
            return (
                False,
                "the device could not decode a test picture; check that TorchCodec suits torch, and --memory-limit",
            )
        pixels = decoder.download(batch)
    except (InferenceFailed, OutOfMemory, Unavailable) as error:
        return False, str(error)
    differences = np.abs(pixels.reshape(len(files), -1).astype(np.int16) - decoded_on_cpu(files, framing))
    mean, rare = differences.mean(axis=1).max(), np.percentile(differences, _RARE_PERCENTILE, axis=1).max()
    return (
        bool(mean <= _MOST_MEAN_DIFFERENCE and rare <= _MOST_RARE_DIFFERENCE),
        f"its pixels differ from the cpu's by {mean:.2f} levels on average, and one in a hundred by {rare:.0f}",
    )


def decoded_on_cpu(files: Sequence[bytes], framing: Framing) -> np.ndarray:
    """Returns each file's pixels as one row, as the CPU's decoders give them."""
    limits = DecodeLimits()
    found = [decode(data, framing, limits, limits.memory_bytes) for data in files]
    return np.stack([np.frombuffer(pixels, np.uint8) for pixels in found if isinstance(pixels, bytes)])


def sample_jpeg(width: int, height: int, subsampling: int, orientation: int) -> bytes:
    """Returns a test picture with detail at every scale, and like a photo less of it in colour than in brightness."""
    rng, pixels = np.random.default_rng(width), np.full((height, width, 3), 128.0)
    for grain, colour in [(128, 1.0), (32, 0.6), (8, 0.3), (4, 0.1)]:
        cells = height // grain + 1, width // grain + 1
        noise = rng.uniform(-40, 40, (*cells, 1)) + colour * rng.uniform(-40, 40, (*cells, 3))
        layer = Image.fromarray((noise + 128).astype(np.uint8)).resize((width, height), Image.Resampling.BILINEAR)
        pixels += np.asarray(layer) - 128.0
    exif, file = Image.Exif(), io.BytesIO()
    exif[ExifTags.Base.Orientation] = orientation
    image = Image.fromarray(pixels.clip(0, 255).astype(np.uint8))
    image.save(file, "JPEG", quality=90, subsampling=subsampling, exif=exif)
    return file.getvalue()
