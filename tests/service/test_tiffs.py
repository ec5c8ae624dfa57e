"""A TIFF of any kind gives the picture that was written into it, or a refusal that names the cause."""

import io
import itertools
import struct
import tracemalloc

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from tests.support.pictures import encoded
from tripod.images.decode import decode
from tripod.images.geometry import Framing
from tripod.images.limits import DecodeLimits, NeedsMemory

HEIGHT, WIDTH = 18, 21  # Rows of 12-bit samples do not end on a byte, and strips and tiles do not fit evenly.
SHARES = np.random.default_rng(0).random((HEIGHT, WIDTH, 5))
RGB, GREY = np.uint8(SHARES[..., :3] * 255), np.uint8(SHARES[..., 0] * 255)
SMOOTH = np.asarray(Image.fromarray(RGB[:2, :2] // 4 + 90).resize((WIDTH, HEIGHT), Image.Resampling.BILINEAR))


def written(values, **options):
    tifffile.imwrite(file := io.BytesIO(), values, **options)
    return file.getvalue()


def outcome(data, limits=None, granted_bytes=1 << 30):
    framing = Framing(height=HEIGHT, width=WIDTH, resize="squash", crop_fraction=1, interpolation="nearest")
    return decode(data, framing, limits or DecodeLimits(), granted_bytes)


def error_of(data, expected):
    """The largest difference, in levels of 255, between what the model would see and the expected picture."""
    found = outcome(data)
    assert isinstance(found, bytes), found
    return np.abs(np.frombuffer(found, np.uint8).reshape(HEIGHT, WIDTH, 3) - np.atleast_3d(expected * 1.0)).max()


def by_hand(strip, tags, order="<"):
    """A TIFF of one strip, for kinds that tifffile does not write. Each tag holds short integers."""
    tags = {256: [WIDTH], 257: [HEIGHT], 273: [8], 278: [HEIGHT], 279: [len(strip)], **tags}
    body, entries = strip + bytes(len(strip) % 2), b""
    for code, values in sorted(tags.items()):
        packed = struct.pack(f"{order}{len(values)}H", *values)
        if len(packed) > 4:
            packed, body = struct.pack(f"{order}I", 8 + len(body)), body + packed
        entries += struct.pack(f"{order}HHI4s", code, 3, len(values), packed)
    start = (b"II*\0" if order == "<" else b"MM\0*") + struct.pack(f"{order}I", 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


def on_white(colour, alpha):
    return colour * alpha + 1 - alpha


# The photometric interpretation, the number of samples, the kinds of the extra ones, and the picture that they mean.
COLOURS = {
    "grey": ("minisblack", 1, None, lambda v: v),
    "white is zero": ("miniswhite", 1, None, lambda v: 1 - v),
    "grey with alpha": ("minisblack", 2, [2], lambda v: on_white(v[..., :1], v[..., 1:])),
    "premultiplied grey": ("minisblack", 2, [1], lambda v: np.minimum(v[..., :1] + 1 - v[..., 1:], 1)),
    "three grey bands": ("minisblack", 3, [0, 0], lambda v: v),
    "RGB": ("rgb", 3, None, lambda v: v),
    "RGB with alpha": ("rgb", 4, [2], lambda v: on_white(v[..., :3], v[..., 3:])),
    "premultiplied RGB": ("rgb", 4, [1], lambda v: np.minimum(v[..., :3] + 1 - v[..., 3:], 1)),
    "RGB, infrared and alpha": ("rgb", 5, [0, 2], lambda v: on_white(v[..., :3], v[..., 4:])),
    "CMYK": ("separated", 4, None, lambda v: (1 - v[..., :3]) * (1 - v[..., 3:])),
}
STORAGES = [
    {},
    {"compression": "packbits", "rowsperstrip": 5},
    {"compression": "lzw", "rowsperstrip": 5},
    {"compression": "zlib", "predictor": True, "tile": (16, 16)},
    {"compression": "zstd", "bigtiff": True},
]


@pytest.mark.parametrize("kind", ["u1", "u2", "u4", "i1", "i2", "i4", "f2", "f4", "f8"])
def test_every_sample_type_colour_byte_order_planarity_and_compression(kind):
    white = 1 if kind[0] == "f" else np.iinfo(kind).max
    for name, order, planes, storage in itertools.product(COLOURS, "<>", ("contig", "separate"), STORAGES):
        photometric, samples, extras, picture = COLOURS[name]
        if samples == 1 and planes == "separate":
            continue
        values = (SHARES[..., :samples] * white).astype(kind)
        stored = values.transpose(2, 0, 1) if planes == "separate" else values.squeeze()
        layout = {"planarconfig": planes, "extrasamples": extras} if samples > 1 else {}
        data = written(stored, photometric=photometric, byteorder=order, **layout, **storage)
        assert error_of(data, 255 * picture(values / white)) < 2, (name, order, planes, storage)


@pytest.mark.parametrize("bits", [1, 2, 4, 6, 10, 12, 14])
def test_samples_that_are_packed_into_bits(bits):
    for name, order in itertools.product(("grey", "white is zero", "RGB"), "<>"):
        photometric, samples, _, picture = COLOURS[name]
        values = np.rint(SHARES[..., :samples] * (2**bits - 1)).astype(int)
        rows = (values[..., None] >> np.arange(bits)[::-1] & 1).reshape(HEIGHT, -1)
        tags = {258: [bits] * samples, 262: [tifffile.PHOTOMETRIC[photometric.upper()]], 277: [samples]}
        strip = np.packbits(rows, axis=1).tobytes()
        for data in (by_hand(strip, tags, order), by_hand(imagecodecs.lzw_encode(strip), tags | {259: [5]}, order)):
            assert error_of(data, 255 * picture(values / (2**bits - 1))) < 1, (name, order)


def with_corner(values, value):
    values = values.copy()
    values[:4, :4] = value
    return values


PALETTE = np.random.default_rng(1).integers(0, 256, (3, 256)).astype("u2")
WIDE_PALETTE = np.tile(PALETTE * 257, 256)
BGR = "".join(
    f'<Item name="COLORINTERP" sample="{n}" role="colorinterp">{colour}</Item>'
    for n, colour in enumerate(("Blue", "Green", "Red"))
)
THREE_BANDS = {"photometric": "minisblack", "planarconfig": "contig"}
SIGNED = np.int8(GREY // 2)
# Blocks of two by two pixels, each as four values of Y and then Cb and Cr.
SUBSAMPLED = by_hand(bytes([124] * 4 + [86, 182]) * 9 * 11, {258: [8] * 3, 262: [6], 277: [3], 530: [2, 2]})
EXACT = {
    "a signed -1": (written(with_corner(SIGNED, -1)), with_corner(SIGNED, 0) / 127 * 255),
    "signed, with its lowest value for no data": (
        written(with_corner(np.int16(GREY / 255 * 32767), -32768)),
        with_corner(GREY, 0),
    ),
    "signed, over its whole range": (written(np.int16(GREY.astype(int) * 257 - 32768)), GREY),
    "8 bits in 32": (written(np.int32(GREY)), GREY),
    "16 bits in 64": (written(np.int64(GREY) * 257), GREY),
    "12 bits in 16, with MaxSampleValue": (
        written(np.uint16(GREY / 255 * 4095), extratags=[(281, "H", 1, 4095)]),
        GREY,
    ),
    "GDAL's no-data value": (
        written(with_corner(np.float32(GREY), 3e38), extratags=[(42113, "s", 0, "3e38")]),
        with_corner(GREY, 0),
    ),
    "GDAL's order of bands": (written(RGB[..., ::-1], extratags=[(42112, "s", 0, BGR)], **THREE_BANDS), RGB),
    "a palette": (written(GREY, colormap=PALETTE * 257), PALETTE.T[GREY]),
    "a palette of 8-bit values": (written(GREY, colormap=PALETTE), PALETTE.T[GREY]),
    "a palette of 65,536": (written(np.uint16(GREY) + 512, colormap=WIDE_PALETTE), PALETTE.T[GREY]),
    "no photometric tag": (by_hand(GREY.tobytes(), {258: [8]}), GREY),
    "lowest bit first": (
        by_hand(imagecodecs.bitorder_encode(GREY.tobytes()), {258: [8], 262: [0], 266: [2]}),
        255 - GREY,
    ),
    "subsampled YCbCr": (SUBSAMPLED, np.array([[[200, 100, 50]]])),
    "fax": (encoded(Image.fromarray(GREY > 99), "TIFF", compression="group4"), (GREY > 99) * 255),
    "LZMA": (written(RGB, compression="lzma"), RGB),
    "the first of several pages": (written(np.uint16([GREY, 255 - GREY]) * 257, photometric="minisblack"), GREY),
    "an ImageJ film": (written(np.uint8([GREY, 255 - GREY]), imagej=True, metadata={"axes": "TYX"}), GREY),
    "OME RGB": (written(np.uint16(RGB) * 257, ome=True, photometric="rgb"), RGB),
}
LOSSY = {
    "JPEG as YCbCr": written(SMOOTH, compression="jpeg"),
    "JPEG as RGB": encoded(Image.fromarray(SMOOTH), "TIFF", compression="jpeg"),
    "JPEG as CMYK": encoded(Image.fromarray(SMOOTH).convert("CMYK"), "TIFF", compression="jpeg"),
    "JPEG in tiles": written(
        SMOOTH, compression="jpeg", tile=(32, 32), subsampling=(1, 1), compressionargs={"level": 100}
    ),
    **{mode: encoded(Image.fromarray(SMOOTH).convert(mode), "TIFF") for mode in ("YCbCr", "LAB", "CMYK")},
}


@pytest.mark.parametrize("case", EXACT)
def test_what_the_tags_say_is_used(case):
    assert error_of(*EXACT[case]) <= 1


@pytest.mark.parametrize("case", LOSSY)
def test_lossy_kinds(case):
    assert error_of(LOSSY[case], SMOOTH) <= 8


@pytest.mark.parametrize("mode", ["1", "L", "LA", "P", "PA", "RGB", "RGBA", "RGBX", "CMYK"])
def test_what_pillow_writes(mode):
    image = Image.fromarray(RGB).convert("P" if mode == "PA" else "RGB").convert(mode)
    for compression in ("raw", "packbits", "tiff_lzw", "tiff_adobe_deflate"):
        assert error_of(encoded(image, "TIFF", compression=compression), np.asarray(image.convert("RGB"))) == 0


@pytest.mark.parametrize("kind", ["u1", "u2", "YCbCr"])
def test_every_orientation(kind):
    across = SMOOTH.transpose(1, 0, 2)
    flips = [np.s_[:], np.s_[:, ::-1], np.s_[::-1, ::-1], np.s_[::-1]]
    stored = [*(SMOOTH[flip] for flip in flips), *(across[flips[n]] for n in (0, 3, 2, 1))]
    for orientation, values in enumerate(stored, 1):
        tags = [(274, "H", 1, orientation)]
        if kind == "YCbCr":
            data = encoded(Image.fromarray(values).convert(kind), "TIFF", tiffinfo={274: orientation})
        else:
            data = written(values.astype(kind) * (np.iinfo(kind).max // 255), extratags=tags)
        assert error_of(data, SMOOTH) <= 3, orientation


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (written(RGB[..., :2], **THREE_BANDS), "2 bands"),
        (written(np.uint8(SHARES[..., :4] * 255), extrasamples=[0] * 3, **THREE_BANDS), "4 bands"),
        (written(np.uint8([GREY] * 5), photometric="minisblack", planarconfig="separate"), "5 bands"),
        (written(RGB.transpose(2, 0, 1), imagej=True, metadata={"axes": "CYX"}), "3 channels on separate pages"),
        (written(np.uint16([GREY] * 2), ome=True, metadata={"axes": "CYX"}), "2 channels on separate pages"),
        (written(np.complex64(GREY)), "COMPLEX"),
        (written(np.uint16(RGB), photometric="cielab"), "CIELAB"),
        (written(np.uint16(GREY), photometric="cfa"), "CFA"),
        (written(RGB, compression="webp"), "WEBP"),
        (written(np.uint16([GREY] * 16), volumetric=True, tile=(16, 16, 16), photometric="minisblack"), "16 slices"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_no_grey_or_colour_picture_is_refused_by_name(data, cause):
    error = outcome(data)
    assert (error.code, cause in error.detail) == ("not_an_image", True), error.detail


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("storage", STORAGES)
def test_a_file_that_is_cut_short_is_damaged_wherever_it_is_cut(storage):
    data = written(np.uint16(RGB) * 257, **storage)
    assert {outcome(data[:end]).code for end in range(8, len(data), 23)} == {"damaged_image"}


@pytest.mark.parametrize("storage", [*STORAGES, {"compression": "lzw", "rowsperstrip": 1000}])
def test_the_limits_are_checked_first_and_the_memory_asked_for_is_enough(storage):
    data = written(np.resize(np.float32(SHARES), (1000, 1000, 3)), photometric="rgb", **storage)
    tracemalloc.start()
    try:
        assert outcome(data, DecodeLimits(max_pixels=999_999)).code == "too_large"
        assert outcome(data, DecodeLimits(memory_bytes=12 << 20)).code == "too_large"
        assert isinstance(asked := outcome(data, granted_bytes=1 << 20), NeedsMemory)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20
        assert isinstance(outcome(data, granted_bytes=asked.size_bytes), bytes)
        assert tracemalloc.get_traced_memory()[1] < asked.size_bytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("code", "codec"), [(5, "lzw"), (8, "zlib"), (34925, "lzma"), (50000, "zstd")])
def test_a_strip_is_never_unpacked_past_the_size_of_the_picture(code, codec):
    data = by_hand(getattr(imagecodecs, f"{codec}_encode")(bytes(8 << 20)), {258: [16], 259: [code], 262: [1]})
    tracemalloc.start()
    try:
        outcome(data)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_a_huge_tile_counts_however_small_the_picture_is():
    tags = {258: [8], 259: [5], 262: [1], 322: [65520], 323: [65520], 324: [8], 325: [4]}
    assert outcome(by_hand(bytes(4), tags)).code == "too_large"
