"""Each wanted frame of a video, an animation or a TIFF is found, with its own pixels and its own time."""

import http.server
import io
import itertools
import struct
import subprocess
import sys
import threading

import av
import numpy as np
import pytest
import tifffile
from PIL import Image, ImageOps

from tests.support.pictures import encoded
from tests.support.videos import RATE, colour_at, grey_of, index_first, pixels_of, video
from tripod.errors import RequestError
from tripod.images import sequences
from tripod.images.geometry import Framing
from tripod.images.limits import DecodeLimits
from tripod.images.sampling import Frame, Survey, pack
from tripod.images.turns import turns
from tripod.inference.output_options import sampling_from

FRAMING = Framing(height=8, width=8, resize="squash")
LIMITS = DecodeLimits()
GRANTED = 1 << 30
B_FRAMES = {"g": 15, "bf": 3, "x264-params": "b-adapt=0:scenecut=0"}
KINDS = {
    "mp4 with B-frames": ("mp4", "libx264", B_FRAMES),
    "mp4 with open GOPs": ("mp4", "libx264", B_FRAMES | {"x264-params": "b-adapt=0:scenecut=0:open-gop=1"}),
    "mov in HEVC": ("mov", "libx265", {"x265-params": "keyint=15:scenecut=0:log-level=none:pools=none"}),
    "mkv with B-frames": ("matroska", "libx264", B_FRAMES),
    "webm": ("webm", "libvpx-vp9", {"g": 15, "crf": 20, "deadline": "realtime"}),
    "avi in H.264 with B-frames": ("avi", "libx264", B_FRAMES),
    "avi in MPEG-4 with B-frames": ("avi", "mpeg4", {"g": 15, "bf": 2, "qmax": 3, "sc_threshold": 10**9}),
    "avi in Motion JPEG": ("avi", "mjpeg", {"qmax": 3}),
}


def surveyed(source, limits=LIMITS, most=None, **options):
    return sequences.survey(source, sampling_from(**options), most, limits, GRANTED)


def corners(pixels):
    return np.frombuffer(pixels, np.uint8).reshape(8, 8, 3)[1::5, 1::5].astype(int)


def decoded(source, frames):
    return sequences.decode_frames(source, frames, FRAMING, LIMITS, GRANTED)


def check(source, expected, **options):
    """Checks the numbers and times of the chosen frames, and their pixels, decoded together and some alone."""
    survey = surveyed(source, **options)
    frames = [*survey.frames()]
    assert [(each.number, each.time) for each in frames] == [(number, pytest.approx(at)) for number, at in expected]
    assert not survey.damage
    together = decoded(source, frames)
    assert together[::3] == [decoded(source, [frame])[0] for frame in frames[::3]]
    for (number, at), pixels in zip(expected, together, strict=True):
        np.testing.assert_allclose(corners(pixels)[0, 0], grey_of(number), atol=8, err_msg=f"frame {number}")
        np.testing.assert_allclose(corners(pixels)[1, 1], colour_at(at), atol=8, err_msg=f"frame {number}")


@pytest.mark.parametrize("kind", KINDS)
def test_each_sample_of_a_video_has_its_own_colour_and_time(kind):
    container, codec, options = KINDS[kind]
    data = video(container, codec, **options)
    check(data, [(number, number / RATE) for number in range(40)], frames="all")
    for step in (10, 3, 34):
        check(data, [(number, number / RATE) for number in range(0, 40, step)], every=step / RATE)


@pytest.mark.parametrize("container", ["mp4", "matroska"])
@pytest.mark.parametrize("start", [0, 7])
def test_a_variable_rate_gives_the_first_frame_of_each_second(container, start, tmp_path):
    times = [0, 0.02, 0.05, 0.5, 0.99, 1.25, 1.26, 1.27, 1.3, 2, 2.9, 5.5, 5.6, 6.001, 6.1]
    path = tmp_path / "clip"
    path.write_bytes(video(container, times=[start + each for each in times], **B_FRAMES | {"g": 6}))
    check(path, [(0, 0), (5, 1.25), (9, 2), (11, 5.5), (13, 6.001)], every=1)


@pytest.mark.parametrize(("degrees", "is_mirrored"), [*itertools.product((0, 90, 180, 270), (False, True))])
def test_a_video_is_turned_upright(degrees, is_mirrored):
    data = video(seconds=2, prepare=lambda stream: stream.set_display_rotation(degrees, is_mirrored), **B_FRAMES)
    frames = [*surveyed(data, every=1).frames()]
    for frame, pixels in zip(frames, decoded(data, frames), strict=True):
        upright = Image.fromarray(pixels_of(frame.number, frame.seconds)).rotate(degrees, expand=True)
        upright = ImageOps.mirror(upright) if is_mirrored else upright
        np.testing.assert_allclose(corners(pixels), corners(upright.resize((8, 8)).tobytes()), atol=8)
    assert [frame.time for frame in frames] == [0, 1]


@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le", "yuv444p"])
def test_a_videos_own_colour_matrix_and_depth_are_used(pixel_format):
    def prepare(stream):
        stream.pix_fmt, stream.codec_context.colorspace = pixel_format, 1

    check(video(seconds=2, prepare=prepare), [(0, 0), (10, 1)], every=1)


@pytest.mark.parametrize("kind", ["mkv with B-frames", "webm", "avi in Motion JPEG", "mp4 with B-frames"])
def test_a_video_that_is_cut_short_says_so_and_keeps_its_whole_frames(kind):
    container, codec, options = KINDS[kind]
    data = video(container, codec, 6, **options)
    data = index_first(data) if container == "mp4" else data
    with av.open(io.BytesIO(data)) as whole:
        packet = [each for each in whole.demux() if each.size][36]
    cut = data[: packet.pos + packet.size // 2]
    survey = surveyed(cut, every=1)
    assert "cut short" in survey.damage
    assert decoded(cut, [*survey.frames()]) == decoded(data, [*surveyed(data, every=1).frames()])[:4]


def test_damage_inside_a_video_fails_the_frames_that_are_built_on_it_and_no_others():
    data = video(g=10, bf=0, **{"x264-params": "scenecut=0"})
    with av.open(io.BytesIO(data)) as whole:
        packet = [*whole.demux()][13]
    damaged = data[: packet.pos] + b"\xff" * packet.size + data[packet.pos + packet.size :]
    frames = [*surveyed(damaged, frames="all").frames()]
    found, clean = decoded(damaged, frames), decoded(data, frames)
    assert [number for number, each in enumerate(found) if each != clean[number]] == [*range(13, 20)]
    assert all(each.code == "damaged_image" for each in found[13:20])


def test_no_cut_or_changed_byte_gives_anything_but_pixels_or_an_error():
    random = np.random.default_rng(0)
    for kind in ("mp4 with B-frames", "webm", "avi in MPEG-4 with B-frames"):
        data = video(*KINDS[kind][:2], 2, **KINDS[kind][2])
        for _ in range(15):
            changed = bytearray(data[: random.integers(20, 2 * len(data))])
            changed[random.integers(12, len(changed))] = random.integers(256)
            found = surveyed(bytes(changed), most=100, every=0.5)
            outcomes = decoded(bytes(changed), [*found.frames()]) if isinstance(found, Survey) else [found]
            assert outcomes and all(isinstance(each, RequestError) or len(each) == 192 for each in outcomes)


@pytest.mark.parametrize(
    ("limits", "most", "options", "flag"),
    [
        (LIMITS, 39, {"frames": "all"}, "--max-frames"),
        (DecodeLimits(max_seconds=3), None, {"every": 1}, "--max-duration"),
        (DecodeLimits(max_pixels=96 * 64 - 1), None, {}, "--max-pixels"),
        (DecodeLimits(memory_bytes=100_000), None, {"every": 1}, "--decode-memory"),
    ],
)
@pytest.mark.parametrize("kind", ["video", "animation"])
def test_a_limit_is_checked_by_the_survey_and_names_its_flag(kind, limits, most, options, flag):
    data = video() if kind == "video" else animation("GIF", [100] * 40)
    error = surveyed(data, limits, most, **options)
    assert error.code == "too_large" and flag in error.detail


@pytest.fixture
def listener():
    """A web server of this test's own, which lists the paths that it is asked for."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            server.paths.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


PLAYLISTS = [
    "#EXTM3U\n#EXT-X-TARGETDURATION:4\n#EXTINF:4,\n{}\n#EXT-X-ENDLIST\n",
    "\ufeff#EXTM3U\r\n#EXTINF:4,\r\n{}\r\n",
    "ffconcat version 1.0\nfile '{}'\n",
    '<?xml version="1.0"?>\n<MPD profiles="urn:mpeg:dash:profile:isoff-on-demand:2011"><BaseURL>{}</BaseURL></MPD>',
]


def test_a_playlist_is_refused_and_what_it_names_is_never_opened(listener, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other.mp4").write_bytes(real := video())
    targets = ["other.mp4", tmp_path / "other.mp4", f"http://127.0.0.1:{listener.server_port}/other.mp4"]
    for text, target in itertools.product(PLAYLISTS, targets):
        playlist = text.format(target).encode()
        for error in (surveyed(playlist, every=1), sequences.first_frame(playlist, FRAMING, LIMITS, GRANTED)[0]):
            assert error.code == "not_an_image" and "playlist" in error.detail
        for head in (real[:32], b"\x1a\x45\xdf\xa3", b"RIFF\0\1\0\0AVI "):  # These reach FFmpeg.
            assert surveyed(head + playlist, every=1).code in ("damaged_image", "not_an_image")
    assert not listener.paths


def test_a_movie_whose_frames_are_in_another_file_is_refused(tmp_path):
    (tmp_path / "other.mov").write_bytes(data := video("mov"))
    name, path = b"other.mov", b"disk:other.mov"
    alias = bytes(14) + b"\4disk".ljust(28, b"\0") + bytes(12) + bytes([len(name)]) + name.ljust(63, b"\0") + bytes(16)
    alias += struct.pack(">hh", 1, 1) + bytes(16) + struct.pack(">hh", 2, len(path)) + path + struct.pack(">hh", -1, 0)
    at, moov = data.index(b"url ", data.index(b"dref")) - 4, data.index(b"moov") - 4
    movie = bytearray(data[:at] + struct.pack(">I4s", 8 + len(alias), b"alis") + alias + data[at + 12 :])
    for box in (b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref"):
        start = movie.index(box, moov) - 4
        struct.pack_into(">I", movie, start, int.from_bytes(movie[start : start + 4]) + len(alias) - 4)
    (reference := tmp_path / "reference.mov").write_bytes(data[:20] + movie[moov:])
    with av.open(reference, options={"enable_drefs": "1"}) as trusting:
        assert len([*trusting.decode()]) == 40
    for source in (reference, reference.read_bytes()):
        assert "has its frames inside it" in surveyed(source, every=1).detail


def test_without_pyav_a_video_names_the_extra():
    code = """
import sys
sys.modules["av"] = None
from tripod.images import geometry, limits, sequences
print(sequences.first_frame(sys.stdin.buffer.read(), geometry.Framing(height=2, width=2), limits.DecodeLimits(), 0)[0])
"""
    said = subprocess.run([sys.executable, "-c", code], input=video(), capture_output=True, check=True).stdout
    assert b"pip install 'tripod-server[video]'" in said and b"EXTRAS=video" in said


def animation(kind, milliseconds):
    times = np.cumsum([0, *milliseconds[:-1]]) / 1000
    first, *others = (Image.fromarray(pixels_of(*each)) for each in enumerate(times))
    return encoded(first, kind, save_all=True, append_images=others, duration=milliseconds, quality=95)


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "AVIF"])
def test_an_animations_frames_have_the_times_that_their_durations_give(kind):
    data = animation(kind, [500, 700, 100, 900, 200])
    check(data, [(0, 0), (1, 0.5), (2, 1.2), (3, 1.3), (4, 2.2)], frames="all")
    check(data, [(0, 0), (2, 1.2), (4, 2.2)], every=1)


def pages(count=3, **options):
    """A TIFF whose pages differ in size and depth, and are each followed by a thumbnail."""
    with tifffile.TiffWriter(file := io.BytesIO(), **options) as writer:
        for number in range(count):
            pixels = pixels_of(number, number, (96 + 8 * number, 64))
            writer.write(pixels.astype(np.uint16) * 257 if number % 2 else pixels, photometric="rgb", metadata=None)
            writer.write(pixels[::8, ::8], photometric="rgb", subfiletype=1, metadata=None)
    return file.getvalue()


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")  # Pillow cannot read a big-endian BigTIFF, and tifffile then does.
@pytest.mark.parametrize("options", [{}, {"byteorder": ">"}, {"bigtiff": True}, {"bigtiff": True, "byteorder": ">"}])
def test_each_page_of_a_tiff_is_read_but_no_thumbnail(options):
    data = pages(**options)
    frames = [*surveyed(data, frames="all").frames()]
    assert [(each.number, each.time) for each in frames] == [(0, None), (1, None), (2, None)]
    for number, pixels in enumerate(decoded(data, frames)):
        assert corners(pixels)[[0, 1], [0, 1]].tolist() == [[grey_of(number)] * 3, [*colour_at(number)]]
    assert surveyed(data, every=5) == surveyed(data, frames="all")
    cut = surveyed(data[: frames[2].address + 9], frames="all")
    assert len([*cut.frames()]) == 2 and "cut short after 2 pages" in cut.damage


def test_a_file_says_whether_it_has_more_than_its_first_frame():
    kinds = ("GIF", "PNG", "WEBP", "AVIF")
    several = [video(), pages(2), *(animation(kind, [100, 100]) for kind in kinds)]
    still = Image.fromarray(pixels_of(0, 0))
    with_preview = encoded(still, "MPO", save_all=True, append_images=[still])
    single = [video(times=[0]), pages(1), with_preview, *(encoded(still, kind) for kind in (*kinds, "TIFF", "JPEG"))]
    for data in (*several, *single):
        pixels, has_more = sequences.first_frame(data, FRAMING, LIMITS, GRANTED)
        assert has_more == surveyed(data, tiles="auto").has_more == (data in several)
        np.testing.assert_allclose(corners(pixels)[[0, 1], [0, 1]], [[grey_of(0)] * 3, colour_at(0)], atol=8)


def test_a_turn_of_tiny_frames_ends_at_a_keyframe_before_its_results_pile_up():
    frames = [Frame(number, number / 30, pixels=64, start=number - number % 30) for number in range(20_000)]
    planned = [turn.frames for turn in turns(Survey(packed=pack(frames, None)), (), part_bytes=192)]
    assert [frame for each in planned for frame in each] == frames
    assert max(map(len, planned)) == 510 and all(each[0].number == each[0].start for each in planned)
