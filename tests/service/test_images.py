import base64
import io
import struct
import zlib
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps
from pytest import approx

from tests.support.pictures import COLOURS, encoded, means, picture
from tripod.images.decode import decode
from tripod.images.geometry import Framing
from tripod.images.jpeg import components_in_first_scan, plain_frame, top_rows
from tripod.images.limits import DecodeLimits, NeedsMemory
from tripod.images.resize import resize
from tripod.models.settings import ModelSettings

INTERPOLATIONS = get_args(get_args(ModelSettings.model_fields["interpolation"].annotation)[0])
GREYS = np.array([[10] * 3, [90] * 3, [170] * 3, [250] * 3])
CLEAR = np.column_stack([COLOURS, [255, 0, 255, 255]])
ON_WHITE = np.where(CLEAR[:, 3:] == 0, 255, COLOURS)
BLACK_AND_WHITE = np.array([[0] * 3, [255] * 3, [255] * 3, [0] * 3])


def turned(orientation, kind):
    """Stored so that it is upright once the tag is obeyed."""
    exif = Image.Exif()
    exif[0x0112] = {6: 8, 8: 6}.get(orientation, orientation)
    stored = ImageOps.exif_transpose(Image.open(io.BytesIO(encoded(exif=exif))))
    exif[0x0112] = orientation
    return encoded(stored, kind, exif=exif)


def png(width, height, data, interlaced=False):
    chunks = [
        (b"IHDR", struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, interlaced)),
        (b"IDAT", zlib.compress(data)),
        (b"IEND", b""),
    ]
    framed = (
        struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body)) for kind, body in chunks
    )
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def interlaced():
    pixels = np.asarray(picture())
    passes = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)]
    return png(96, 64, b"".join(b"\0" + row.tobytes() for y, x, dy, dx in passes for row in pixels[y::dy, x::dx]), True)


SIXTEEN_BITS = Image.fromarray(np.asarray(picture(GREYS[:, :1])).astype(np.uint16) * 257)
LATER_FRAMES = {"save_all": True, "append_images": [picture(GREYS)]}


def tiff(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def with_one_pixel(values, value):
    values = values.copy()
    values[0, 0] = value
    return values


SHARES, GREY_SHARES = np.asarray(picture()) / 255, np.asarray(picture(GREYS[:, :1]), np.float32) / 255
JPEGS = {
    "baseline": {},
    "progressive": {"progressive": True},
    "restarts": {"restart_marker_rows": 1},
    "full colour": {"subsampling": 0},
}
CASES = {
    **{f"{name} JPEG with no end": (encoded(kind="JPEG", **options)[:-2], COLOURS) for name, options in JPEGS.items()},
    "JPEG with half an end": (encoded(kind="JPEG")[:-1], COLOURS),
    "large JPEG with no end": (encoded(picture(width=2000, height=1500), "JPEG")[:-2], COLOURS),
    **{f"{kind} RGB TIFF": (tiff(SHARES.astype(kind), photometric="rgb"), COLOURS) for kind in ("f2", "f4", "f8")},
    "float64 grey TIFF": (tiff(GREY_SHARES.astype("f8") * 255, compression="zlib"), GREYS),
    "float TIFF in planes": (tiff(SHARES.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"), COLOURS),
    "clear float TIFF": (tiff(np.asarray(picture(CLEAR)) / 255, photometric="rgb", extrasamples=[2]), ON_WHITE),
    "turned float TIFF": (tiff(SHARES[::-1, ::-1], photometric="rgb", extratags=[(274, 3, 1, 3)]), COLOURS),
    **{f"float TIFF with {odd}": (tiff(with_one_pixel(GREY_SHARES, odd)), GREYS) for odd in (1.02, 40, np.inf, -3)},
    "float TIFF just over 255": (tiff(with_one_pixel(GREY_SHARES * 255, 258)), GREYS),
    "dark float TIFF": (tiff(with_one_pixel(np.ones_like(GREY_SHARES), 200)), [[1] * 3] * 4),
    **{kind: (encoded(kind=kind), COLOURS) for kind in ("JPEG", "PNG", "WEBP", "AVIF", "GIF", "BMP", "TIFF", "PPM")},
    **{f"animated {kind}": (encoded(kind=kind, **LATER_FRAMES), COLOURS) for kind in ("GIF", "WEBP", "PNG", "MPO")},
    **{f"orientation {n}": (turned(n, "JPEG"), COLOURS) for n in range(2, 9)},
    **{f"turned {kind}": (turned(6, kind), COLOURS) for kind in ("PNG", "WEBP", "TIFF", "AVIF")},
    **{f"clear {kind}": (encoded(picture(CLEAR), kind), ON_WHITE) for kind in ("PNG", "WEBP", "GIF", "TIFF")},
    **{f"16-bit {kind}": (encoded(SIXTEEN_BITS, kind), GREYS) for kind in ("PNG", "TIFF", "PPM")},
    "HEIC": (Path(__file__).with_name("quadrants.heic").read_bytes(), COLOURS),
    "progressive": (encoded(kind="JPEG", progressive=True), COLOURS),
    "large JPEG": (encoded(picture(width=4000, height=3000), "JPEG"), COLOURS),
    "large PNG": (encoded(picture(width=2400, height=1800)), COLOURS),
    "CMYK": (encoded(picture().convert("CMYK"), "JPEG"), COLOURS),
    "grey": (encoded(picture(GREYS[:, :1]), "JPEG"), GREYS),
    "palette": (encoded(picture().quantize(4)), COLOURS),
    "1-bit": (encoded(picture(BLACK_AND_WHITE).convert("1")), BLACK_AND_WHITE),
    "interlaced": (interlaced(), COLOURS),
    "one pixel": (encoded(Image.new("RGB", (1, 1), (9, 99, 199))), [[9, 99, 199]] * 4),
    "thin": (encoded(Image.new("RGB", (60_000, 1), (9, 99, 199))), [[9, 99, 199]] * 4),
}


@pytest.mark.parametrize("case", CASES)
def test_the_model_sees_the_picture_as_a_person_would(server, case):
    data, colours = CASES[case]
    forms = [{"content": data}, {"files": {"image": data}}, {"json": {"images": [base64.b64encode(data).decode()]}}]
    for form in forms:
        (result,) = server.post("/v1/classify?top_k=0", **form).json()["results"]
        assert result["scores"] == approx(means(colours), abs=8)


@pytest.mark.parametrize("kind", ["ICO", "TGA", "PCX", "EPS", "JPEG2000"])
def test_other_decoders_are_off(server, kind):
    assert server.post("/v1/classify", content=encoded(kind=kind)).status_code == 415


@pytest.mark.parametrize("options", JPEGS.values(), ids=JPEGS)
def test_a_jpeg_that_lacks_pixels_is_damaged_wherever_it_is_cut(options):
    data = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (40, 48, 3), np.uint8)), "JPEG", **options)
    for end in [*range(data.index(b"\xff\xda"), len(data) - 4), len(data) - 2]:
        found = decode(data[:end], Framing(height=32, width=32, crop_fraction=0.8), DecodeLimits(), 32 << 20)
        assert isinstance(found, bytes) == (end == len(data) - 2), end


def test_a_tiff_that_is_no_picture_or_is_cut_short_or_huge_is_named(server):
    whole = tiff(SHARES, photometric="rgb")
    bands = tiff(np.zeros((8, 8, 9), "f4"), photometric="minisblack", planarconfig="contig")
    for data, code in [(bands, "not_an_image"), (whole[:9000], "damaged_image"), (whole[:6], "damaged_image")]:
        assert server.post("/v1/classify", content=data).json()["code"] == code
    assert decode(whole, Framing(height=8, width=8), DecodeLimits(max_pixels=99), 1 << 20).code == "too_large"
    assert isinstance(decode(whole, Framing(height=8, width=8), DecodeLimits(), 1 << 10), NeedsMemory)


@pytest.mark.parametrize("size", [(90, 40), (41, 97), (64, 64), (9, 5), (3000, 1000), (60_000, 1)])
@pytest.mark.parametrize("colour", [(255,), (0, 99, 200)])
def test_padding_is_that_of_a_taggers_own_script(size, colour):
    image, side = picture().resize(size), max(size)
    framing = Framing(height=32, width=32, resize="pad", pad_colour=colour)
    found = np.frombuffer(decode(encoded(image), framing, DecodeLimits(), 64 << 20), np.uint8).reshape(32, 32, 3)
    if side > 10_000:
        assert tuple(found[0, 0]) == (colour * 3)[:3]
        return
    ground = Image.new("RGB", (side, side), (colour * 3)[:3])
    ground.paste(image, ((side - size[0]) // 2, (side - size[1]) // 2))
    gaps = np.abs(found - np.asarray(ground.resize((32, 32), Image.Resampling.BICUBIC), int))
    assert gaps.mean() < (0.05 if side < 190 else 2)


def test_reduced_decoding_can_be_turned_off():
    data = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (400, 400, 3), np.uint8)), "JPEG")
    expected = np.asarray(Image.open(io.BytesIO(data)).resize((50, 50), Image.Resampling.BICUBIC), int).ravel()
    for given in (data, data + b"not plain"):
        gaps = [
            np.abs(
                np.frombuffer(
                    decode(given, Framing(height=50, width=50, reduced_decode=on), DecodeLimits(), 1 << 25), np.uint8
                )
                - expected
            ).mean()
            for on in (True, False)
        ]
        assert gaps[1] < 0.05 < gaps[0]


def test_a_header_that_claims_too_many_pixels_is_enough_to_refuse(server):
    response = server.post("/v1/classify", content=png(30_000, 30_000, b"\0"))
    assert response.status_code == 413
    assert "--max-pixels" in response.text


def test_only_a_jpeg_of_several_scans_is_charged_for_its_coefficients():
    def decoded(data):
        return decode(data, Framing(height=8, width=8), DecodeLimits(), 8 << 20)

    large = picture(width=4000, height=3000)
    baseline = encoded(large, "JPEG")
    assert len(decoded(baseline)) == 8 * 8 * 3
    assert isinstance(decoded(encoded(large, "JPEG", progressive=True)), NeedsMemory)
    scan = baseline.index(b"\xff\xda")
    one_component_first = baseline[:scan] + bytes.fromhex("ffda 0008 01 0100 003f00") + baseline[scan + 14 :]
    assert isinstance(decoded(one_component_first), NeedsMemory)


def test_the_first_scan_is_found_past_thumbnails_and_stray_bytes():
    thumbnail = encoded(picture(GREYS[:, :1]), "JPEG")
    data = encoded(kind="JPEG", comment=thumbnail)
    assert components_in_first_scan(thumbnail) == 1
    assert components_in_first_scan(data) == 3
    assert components_in_first_scan(data.replace(b"\xff\xfe", b"stray\xff\x00\xff\xff\xfe", 1)) == 3
    assert components_in_first_scan(data[:200]) is None


@pytest.mark.parametrize("seed", range(6))
def test_a_plain_jpeg_gives_what_it_would_with_metadata_even_when_damaged(seed):
    def outcome(data):
        result = decode(data, Framing(height=32, width=40, crop_fraction=0.9), DecodeLimits(), 32 << 20)
        return getattr(result, "code", result)

    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(0, 256, (*rng.integers(9, 140, 2), 3), np.uint8))
    whole = encoded(image, "JPEG", subsampling=seed % 3, restart_marker_rows=seed % 2)
    assert plain_frame(whole)[:2] == image.size
    scan = whole.index(b"\xff\xda")
    changed = [whole[:at] + rng.bytes(1) + whole[at + 1 :] for at in rng.integers(scan + 14, len(whole), 20).tolist()]
    for data in (whole, whole[:-2], whole[: (scan + len(whole)) // 2], whole + b"more", *changed):
        with_metadata = data[:2] + b"\xff\xe1\x00\x04\x00\x00" + data[2:]
        assert plain_frame(with_metadata) is None
        assert outcome(data) == outcome(with_metadata)


@pytest.mark.parametrize("subsampling", range(3))
def test_the_top_rows_of_a_jpeg_are_those_of_the_whole(subsampling):
    pixels = np.random.default_rng(0).integers(0, 256, (50, 21, 3), np.uint8)
    data = encoded(Image.fromarray(pixels), "JPEG", subsampling=subsampling)
    whole = np.asarray(Image.open(io.BytesIO(data)))
    for rows in range(1, 51):
        shorter, height = top_rows(data, plain_frame(data), rows)
        found = np.asarray(Image.open(io.BytesIO(shorter)))
        assert len(found) == height <= rows + 1
        np.testing.assert_array_equal(found[:rows], whole[:rows])


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("height", [20, 61, 150, 333])
def test_rows_below_the_crop_change_nothing_unless_they_are_missing(interpolation, height):
    def outcome(data):
        framing = Framing(height=24, width=24, crop_fraction=0.6, interpolation=interpolation)
        return decode(data, framing, DecodeLimits(), 32 << 20)

    data = encoded(Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, 99, 3), np.uint8)), "JPEG")
    assert outcome(data) == outcome(data + b"a trailer, with which every row is decoded")
    assert outcome(data[:-40]).code == "damaged_image"


def test_a_jpeg_whose_size_is_in_doubt_is_not_plain():
    data = encoded(kind="JPEG")
    frame = data.index(b"\xff\xc0")
    for inserted in (data[frame : frame + 19], b"stray", b"\xff", b"\xff\xfe\x00\x00"):
        assert plain_frame(data[:frame] + inserted + data[frame:]) is None
    assert all(plain_frame(data[:end]) is None for end in range(data.index(b"\xff\xda")))


def test_the_preview_is_what_the_model_sees(server):
    preview = Image.open(io.BytesIO(server.post("/v1/preview", content=CASES["orientation 6"][0]).content))
    assert preview.size == (16, 16)
    assert preview.getpixel((2, 2)) == approx(tuple(COLOURS[0].tolist()), abs=8)


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize("seed", range(8))
def test_resizing_gives_pillows_pixels(interpolation, seed):
    rng = np.random.default_rng(seed)
    image = Image.fromarray(rng.integers(0, 256, (*rng.integers(20, 700, 2), 3), np.uint8))
    style = {"resize": "crop", "crop_fraction": 0.875} if seed % 2 else {"resize": "squash"}
    framing = Framing(height=64, width=64, interpolation=interpolation, **style)
    box = tuple(np.multiply(framing.box(*image.size), image.size * 2).tolist())
    # Spelled out as two passes, since newer releases of Pillow swap them for very tall images.
    kind = Image.Resampling[interpolation.upper()]
    across = image.resize((64, image.height), kind, (box[0], 0, box[2], image.height))
    expected = np.asarray(across.resize((64, 64), kind, (0, box[1], 64, box[3])), int).ravel()
    gaps = np.abs(np.frombuffer(resize(image, box, framing), np.uint8) - expected)
    assert gaps.max() <= 2 and gaps.mean() < 0.05
