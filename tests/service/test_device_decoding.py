"""`--decode device`, on torch's CPU and on the fake card."""

import io
import sys
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import ExifTags, Image, ImageOps

from tests.service.test_decisions import LOADED
from tests.support.device_jpegs import SIZES, as_pillow_frames_it, launches_of
from tests.support.pictures import encoded, photo
from tests.support.processes import plugins, serving, until
from tripod.images.decode import decode
from tripod.images.geometry import Framing
from tripod.images.jpeg import device_frame
from tripod.images.limits import DecodeLimits
from tripod.worker import jpegs
from tripod_backends import ImageInput

pytestmark = pytest.mark.needs("torch", "torchcodec")

FRAMING = Framing(height=224, width=224, crop_fraction=0.875)


def jpeg(name="chelsea.png", orientation=None, size=None, **options):
    image, exif = Image.open(photo(name)).convert("RGB"), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation or 1
    return encoded(
        image.resize(size or image.size), "JPEG", quality=90, **options, **({"exif": exif} if orientation else {})
    )


def without_tables(data):
    """Its markers are in order, and no decoder can read it."""
    return data.replace(b"\xff\xdb", b"\xff\xfe")


def new_decoder(framing):
    import torch

    from tripod_backends.engines.torch_jpegs import TorchJpegDecoder

    return TorchJpegDecoder(ImageInput(name="x", height=framing.height, width=framing.width), torch.device("cpu"))


@pytest.mark.parametrize(
    "framing",
    [
        FRAMING,
        Framing(height=200, width=260, resize="squash", interpolation="bilinear"),
        Framing(height=384, width=384),
    ],
)
def test_every_orientation_gives_the_cpus_pixels_and_a_bad_file_fails_alone(framing):
    files = [jpeg(), *(jpeg(orientation=each) for each in range(1, 9)), jpeg(size=(333, 501), subsampling=0), jpeg()]
    files[3:3] = [without_tables(jpeg())]
    decoder = new_decoder(framing)
    places, batch = decoder.decode([jpegs.described(data, framing) for data in files])
    assert places == [place for place in range(len(files)) if place != 3]
    for place, pixels in zip(places, decoder.download(batch), strict=True):
        expected = np.frombuffer(decode(files[place], framing, DecodeLimits(), 1 << 30), np.uint8)
        difference = np.abs(pixels.ravel().astype(int) - expected)
        assert difference.mean() < 0.3 and np.percentile(difference, 99.9) <= 1


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data)))


def launches_and_pixels(files, framing):
    """TorchCodec's own operations are left out, since on a card its one call is one operation."""
    import torch

    from tripod_backends.engines import torch_jpegs

    batch, calls = [jpegs.described(data, framing) for data in files], []
    # nvJPEG gives each image as three contiguous planes.
    images = [each.contiguous() for each in torch_jpegs.decoded([each.data for each in batch], torch.device("cpu"))]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch_jpegs, "decoded", lambda some, _: calls.append(len(some)) or images)
        launches, (places, pixels) = launches_of(lambda: new_decoder(framing).decode(batch))
    assert (places, calls) == (list(range(len(files))), [len(files)])
    return launches, pixels.numpy()


def test_32_sizes_take_the_launches_of_one_size_and_give_pillows_pixels():
    mixed = [jpeg(orientation=1 + place % 8, size=size) for place, size in enumerate(SIZES)]
    launches, pixels = launches_and_pixels(mixed, FRAMING)
    assert launches == launches_and_pixels([jpeg()] * 32, FRAMING)[0] == launches_and_pixels([jpeg()] * 2, FRAMING)[0]
    assert np.abs(pixels - np.stack([as_pillow_frames_it(upright(data), FRAMING) for data in mixed])).max() <= 3


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("resize", ["crop", "squash"])
def test_noise_of_any_size_is_resized_as_pillow_does_it(interpolation, resize):
    """Black and white noise shows a tap that is out of place, and a pass that is not clipped."""
    rng, files = np.random.default_rng(0), []
    framing = Framing(height=24, width=40, resize=resize, interpolation=interpolation, crop_fraction=0.9)
    for place, size in enumerate([(1, 1), (2, 7), (32, 32), (33, 65), (900, 700), *rng.integers(40, 160, (19, 2))]):
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 1 + place % 8
        image = Image.fromarray(255 * rng.integers(0, 2, (*size, 3), np.uint8))
        files.append(encoded(image, "JPEG", quality=100, subsampling=0, exif=exif))
    _, pixels = launches_and_pixels(files, framing)
    expected = np.stack([as_pillow_frames_it(upright(data), framing, across_first=True) for data in files])
    assert np.abs(pixels - expected).max() <= 2


def test_a_batch_over_the_pixel_limit_or_short_of_memory_is_decoded_in_parts(monkeypatch):
    import torch

    from tripod_backends.engines import torch_jpegs

    files = [jpegs.described(jpeg(size=(300 + 10 * place, 300)), FRAMING) for place in range(7)]
    decoder, real, counts = new_decoder(FRAMING), torch_jpegs.decoded, []
    _, expected = decoder.decode(files)

    def decoded(some, device):
        counts.append(len(some))
        if len(some) > 3:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return real(some, device)

    monkeypatch.setattr(torch_jpegs, "decoded", decoded)
    monkeypatch.setattr(torch_jpegs, "_MOST_PIXELS", 400_000)
    places, batch = decoder.decode(files)
    assert (places, counts) == (list(range(7)), [4, 2, 2, 3]) and torch.equal(batch, expected)


def test_a_missing_torchcodec_is_named_with_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "torchcodec.decoders", None)
    loaded = jpegs.checked(SimpleNamespace(jpeg_decoder=new_decoder(FRAMING)), LOADED, FRAMING)
    assert not loaded.decodes_jpegs and "pip install 'torchcodec" in loaded.notes[-1]


def test_only_whole_plain_jpegs_of_usual_shape_are_for_a_device():
    cat = Image.open(photo("chelsea.png"))
    assert device_frame(jpeg()) and device_frame(jpeg(orientation=6))
    others = [jpeg(progressive=True), jpeg(keep_rgb=True), jpeg()[:-900], jpeg(size=(900, 200)), encoded(cat)]
    others += [encoded(cat.convert(mode), "JPEG") for mode in ("L", "CMYK")]
    assert not any(map(device_frame, others)) and not device_frame(jpeg(), max_pixels=1000)


def blocky_colour(planes):
    """As a decoder that repeats subsampled colour, and does not interpolate it."""
    light = (planes.float() * planes.new_tensor([77, 150, 29]).view(3, 1, 1)).sum(0) / 256
    colour, (height, width) = planes.float() - light, light.shape
    colour = colour[:, ::2, ::2].repeat_interleave(2, 1).repeat_interleave(2, 2)[:, :height, :width]
    return (light + colour).round().clamp(0, 255).byte()


@pytest.mark.parametrize(
    ("spoil", "works"),
    [
        (lambda planes: planes, True),
        (blocky_colour, True),
        (lambda planes: planes.flip(0), False),
        (lambda planes: planes.roll(1, 2), False),
        (lambda planes: planes.clamp(max=252) + 3, False),
        (lambda planes: planes[:, 1:], False),
    ],
)
def test_the_check_at_load_turns_it_off_where_pixels_differ(monkeypatch, spoil, works):
    from tripod_backends.engines import torch_jpegs

    real = torch_jpegs.decoded
    monkeypatch.setattr(torch_jpegs, "decoded", lambda *given: [*map(spoil, real(*given))])
    session = SimpleNamespace(jpeg_decoder=new_decoder(FRAMING))
    loaded = jpegs.checked(session, LOADED, FRAMING)
    assert loaded.decodes_jpegs == works, loaded.notes
    assert ("--decode device is off" in loaded.notes[-1]) != works


@pytest.fixture(scope="module")
def uploads(probe):
    """Plain JPEGs, other files, all of them as a form's files, and what the cpu's decoders make of that form."""
    plain = [jpeg(), jpeg("coffee.png", orientation=6), jpeg("astronaut.png", orientation=3)] * 3
    others = [without_tables(jpeg()), jpeg(progressive=True), jpeg()[:-900], encoded(Image.open(photo("coffee.png")))]
    files = [("f", data) for data in (*plain[:2], *others, *plain[2:])]
    with serving(probe, "--device", "cpu", "--engine", "onnxruntime", "--decode", "device") as server:
        expected = server.post("/v1/classify?top_k=0", files=files).json()["results"]
        assert "--decode device is off" in server.log and not server.metric("tripod_device_jpegs_total")
    assert [each["error"]["code"] for each in expected if "error" in each] == ["damaged_image"] * 2
    return plain, others, files, expected


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_server_gives_the_same_answers_and_the_same_errors(probe, uploads, tmp_path, device):
    env = plugins(tmp_path, cuda="fake_cuda:Adapter")
    flags = "--device", device, "--engine", "torch", "--max-batch", "4", "--decode", "device"
    plain, others, files, expected = uploads
    with serving(probe, *flags, env=env) as server:
        results = server.post("/v1/classify?top_k=0", files=files).json()["results"]
        counts = [server.metric(f'tripod_device_jpegs_total{{outcome="{each}"}}') for each in ("decoded", "returned")]
        assert counts == [len(plain), 1], server.log
        assert server.post("/v1/classify", content=others[0]).status_code == 422
        if device == "cuda":
            (tmp_path / "sticky").touch()
            assert server.classify(plain[0], top_k=0)["scores"] == pytest.approx(expected[0]["scores"], abs=1e-3)
            assert server.metric('tripod_device_jpegs_total{outcome="returned"}') == 3
    for result, wanted in zip(results, expected, strict=True):
        assert result.get("error") == wanted.get("error")
        assert result.get("scores", []) == pytest.approx(wanted.get("scores", []), abs=1)


def test_without_the_flag_a_card_decodes_once_that_has_been_checked_and_timed(probe, tmp_path):
    def verdicts():
        (placement,) = server.get("/v1/models/probe").json()["placements"]
        return [note for note in placement["notes"] if "decod" in note]

    flags = "--device", "cuda", "--engine", "torch", "--max-batch", "32"
    with serving(probe, *flags, env=plugins(tmp_path, cuda="fake_cuda:Adapter")) as server:
        (verdict,) = until(verdicts, 120)
        # By the fake card's clock an operation takes 10 microseconds, which no CPU's decoders can match.
        assert verdict.startswith("decodes plain JPEGs on the device") and "times as fast" in verdict
        until(lambda: server.classify(jpeg()) and server.metric('tripod_device_jpegs_total{outcome="decoded"}'))
