"""Reads the frames of a video with PyAV. Runs in the decoder processes."""

import io
import itertools
import struct
from array import array
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from PIL import ExifTags, Image

from tripod.errors import RequestError
from tripod.images.limits import DecodeLimits
from tripod.images.sampling import Frame, Sampling, Source, Survey, pack, tiles_in
from tripod.images.signatures import HEAD_BYTES, video_format_of
from tripod.processes.memory_limit import limited_memory

try:
    import av
    from av.container import InputContainer
    from av.sidedata.sidedata import SideDataContainer
    from av.video.reformatter import VideoReformatter
except ImportError:
    raise RequestError(
        "not_an_image",
        "this is a video, which needs PyAV; where Tripod runs, run: pip install 'tripod-server[video]', "
        "or build its container image with --build-arg EXTRAS=video",
    ) from None

Packets = Iterator["av.Packet[av.VideoStream]"]

MOST_FRAMES = 5_000_000
# A codec may keep 16 frames to refer to, and the wanted frame is copied on its way to RGB.
_BYTES_PER_PIXEL = 40
# Decoding a video's pixel takes about a fifth of the time of decoding and resizing a photo's.
_COST = 0.2
# What may have to be decoded to reach one frame from its keyframe: about 10,000 frames of 1080p.
_MOST_PIXELS_FROM_KEYFRAME = 20_000_000_000
_ROUNDING_PIXELS = 1 << 18
# A video leaves one decoder to other requests, so on two cores only threads can use both.
_THREADS = 3
_SLACK_SECONDS = 0.5
# For the threads' stacks, and for the demuxer's tables of a long video.
_SPARE_BYTES = 256 << 20
# Frames are stored out of order by up to this many places.
_MOST_REORDERED = 32
# AVI stores no order of display, and FFmpeg cannot work one out for these codecs. Their frames are counted instead.
_UNORDERED_IN_AVI = ("h264", "hevc")
# The EXIF orientation for the signs of a display matrix's a, b, c and d.
_ORIENTATIONS = {
    (-1, 0, 0, 1): 2, (-1, 0, 0, -1): 3, (1, 0, 0, -1): 4, (0, 1, 1, 0): 5,
    (0, 1, -1, 0): 6, (0, -1, -1, 0): 7, (0, -1, 1, 0): 8,
}  # fmt: skip
_REENCODE = "encode it again, as with ffmpeg -i FILE new.mp4"


@contextmanager
def _opened(source: Source, limits: DecodeLimits) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    """Open a video so that FFmpeg can read nothing but `source`.

    The demuxer is the one that the signature names, so it is never one for playlists, and it is allowed no protocol.
    """
    # A video may hold larger frames than its header gives, and a codec rounds their width up.
    most_pixels = min(limits.max_pixels + _ROUNDING_PIXELS, limits.memory_bytes // _BYTES_PER_PIXEL, 2**31 - 1)
    file: BinaryIO = io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")
    with file, limited_memory(limits.memory_bytes + _SPARE_BYTES):
        demuxer, _ = video_format_of(file.read(HEAD_BYTES)), file.seek(0)
        if demuxer is None:
            raise RequestError("damaged_image", "the video changed while it was being read; run this again")
        options = {"protocol_whitelist": "none", "max_pixels": str(most_pixels), "threads": "1"}
        try:
            container = av.open(file, "r", demuxer, options, metadata_errors="replace")
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            detail = f"the video is damaged or cut short ({error.strerror}); send it again, or {_REENCODE}"
            raise RequestError("damaged_image", detail) from None
        with container:
            cover = av.stream.Disposition.attached_pic
            moving = (each for each in container.streams.video if cover not in each.disposition)
            if (stream := next(moving, None)) is None:
                raise RequestError("not_an_image", "this file has no video track; send a video or an image")
            if not stream.codec_context:
                raise RequestError("not_an_image", f"FFmpeg has no decoder for this video's codec; {_REENCODE}")
            stream.codec_context.options = {"max_pixels": options["max_pixels"]}
            stream.codec_context.thread_type, stream.codec_context.thread_count = "AUTO", _THREADS
            yield container, stream


def survey(source: Source, sampling: Sampling, most: int | None, limits: DecodeLimits) -> Survey:
    """List the wanted frames from the packets' timestamps, and check the limits. No packet is decoded for that."""
    with _opened(source, limits) as (container, stream):
        width, height = size = stream.codec_context.width, stream.codec_context.height
        if not (pixels := width * height):
            raise RequestError(
                "damaged_image",
                f"the video is damaged, or its frames are too large to be measured; {_REENCODE}, "
                "or raise --max-pixels and --decode-memory",
            )
        limits.check_size(size)
        limits.check_memory(held_bytes := pixels * _BYTES_PER_PIXEL, f"{width} x {height} video")
        assert stream.time_base is not None
        tick = float(stream.time_base)
        stated_seconds = stream.duration * tick if stream.duration else (container.duration or 0) / av.time_base
        if container.format.name == "avi":  # FFmpeg shortens the duration of an AVI that is cut short.
            stated_seconds = max(stated_seconds, stream.frames * tick)
        if sampling.has_frames:
            _check_length(stream.frames, stated_seconds, limits)
        index = _index(container, stream, is_whole=sampling.has_frames)
    stamps, keys, tiles = index.stamps, index.keys, tiles_in(sampling, size)
    if sampling.has_frames:
        _check_length(len(stamps), (stamps[-1] - stamps[0]) * tick, limits)

    def frame(number: int) -> Frame:
        stamp = int(stamps[number])
        key = int(keys[keys.searchsorted(stamp, "right") - 1])
        start = int(stamps.searchsorted(key))
        if (number - start) * pixels > _MOST_PIXELS_FROM_KEYFRAME:
            detail = f"frame {number} is {number - start} frames after a keyframe, which is too far to decode"
            raise RequestError("too_large", f"{detail}; {_REENCODE}")
        return Frame(number, (stamp - int(stamps[0])) * tick, pixels, tiles, start, stamp, key)

    # A file need not say how long its last frame is shown.
    slack_seconds = max(_SLACK_SECONDS, 2 * tick * int(np.diff(stamps).max(initial=0)))
    is_short = sampling.has_frames and (index.is_cut or index.end_seconds < stated_seconds - slack_seconds)
    short = f"the video is damaged or cut short: it ends at {index.end_seconds:.1f} s of {stated_seconds:.1f} s"
    return Survey(
        packed=pack(map(frame, sampling.chosen(((stamps - stamps[0]) * tick).data)), most),
        has_more=len(stamps) > 1,
        held_bytes=held_bytes,
        cost=_COST,
        damage=f"{short}; copy it again" if is_short else None,
    )


def _check_length(frames: int, seconds: float, limits: DecodeLimits) -> None:
    if frames > MOST_FRAMES:
        raise _too_many_frames()
    limits.check_duration(seconds)


def _too_many_frames() -> RequestError:
    return RequestError("too_large", f"a video may have {MOST_FRAMES} frames and this one has more; split it")


@dataclass(frozen=True, slots=True)
class _Index:
    """The timestamps of a video's frames and of its keyframes, in order, and when the last of its tracks ends."""

    stamps: np.ndarray
    keys: np.ndarray
    end_seconds: float
    is_cut: bool
    """Whether the file ends in the middle of a packet, or cannot be read to its end."""


def _index(container: InputContainer, stream: av.VideoStream, *, is_whole: bool) -> _Index:
    """Read the packets' timestamps: all of them, or only enough to find the first frame."""
    stamps, keys, ends, is_cut = array("q"), array("q"), dict[av.stream.Stream, int](), False
    try:
        for packet in container.demux():
            if (stamp := _stamp(packet)) is None:
                continue
            if is_cut := packet.is_corrupt:
                continue
            ends[packet.stream] = max(ends.get(packet.stream, stamp), stamp + (packet.duration or 0))
            if packet.stream is not stream:
                continue
            if packet.is_keyframe:
                keys.append(stamp)
            # An edit list hides some frames, and those before the first keyframe cannot be decoded.
            if keys and stamp >= keys[0] and not packet.is_discard:
                stamps.append(stamp)
            if max(len(stamps), len(keys)) > MOST_FRAMES or (not is_whole and len(stamps) > _MOST_REORDERED):
                break
    except av.InvalidDataError:  # The frames before the damage are kept.
        is_cut = True
    if not stamps:
        raise RequestError("damaged_image", "the video holds no whole frame; send a file that has its frames inside it")
    if len(stamps) > MOST_FRAMES:
        raise _too_many_frames()
    end_seconds = max(float(end * (track.time_base or 0)) for track, end in ends.items())
    return _Index(np.unique(stamps), np.unique(keys), end_seconds, is_cut)


def _stamp(packet: "av.Packet[Any]") -> int | None:
    return None if not packet.size else packet.dts if packet.pts is None else packet.pts


def pictures(source: Source, frames: Sequence[Frame], limits: DecodeLimits) -> Generator[Image.Image | RequestError]:
    """Yield each of `frames` in RGB, with its rotation as an EXIF orientation, or an error if that frame is damaged."""
    reformatter = VideoReformatter()
    with _opened(source, limits) as (container, stream):
        is_avi = container.format.name == "avi"
        is_counted = is_avi and stream.codec_context.name in _UNORDERED_IN_AVI
        for run in _runs(frames):
            packets = _packets_from(container, stream, run[0])
            if not is_avi:
                packets = _needed(packets, stream, {frame.address for frame in run})
            decoded = _decoded(stream, packets, run[0].start if is_counted else None)
            shown, ahead = None, next(decoded, None)
            for frame in run:
                wanted = frame.number if is_counted else frame.address
                # A packet may give no picture of its own, as the second field of a frame does. The last then stays.
                while ahead and ahead[0] <= wanted:
                    shown = ahead[1]
                    if ahead[0] == wanted:
                        break
                    ahead = next(decoded, None)
                damaged = f"frame {frame.number} is damaged or cut short; copy the video again"
                yield RequestError("damaged_image", damaged) if shown is None else _picture(shown, reformatter)


def _runs(frames: Sequence[Frame]) -> Iterator[list[Frame]]:
    """Group the frames into runs that are decoded without a seek. A seek is made wherever it passes over a frame."""
    run: list[Frame] = []
    for frame in frames:
        if run and frame.start > run[-1].number + 1:
            yield run
            run = []
        run.append(frame)
    yield run


def _packets_from(container: InputContainer, stream: av.VideoStream, frame: Frame) -> Packets:
    """Yield the packets from the keyframe of `frame` on. Some demuxers seek past it, and are then asked for less."""
    assert stream.time_base is not None
    for seconds_before in (0, 1, 1_000_000):
        with suppress(av.FFmpegError):
            container.seek(frame.start_address - int(seconds_before / stream.time_base), stream=stream)
        packets = (packet for packet in container.demux(stream) if packet.size)
        with suppress(av.InvalidDataError):
            for packet in packets:
                if packet.is_keyframe and (stamp := _stamp(packet)) is not None and stamp >= frame.start_address:
                    if stamp > frame.start_address:
                        break
                    yield packet
                    yield from packets
                    return


def _needed(packets: Packets, stream: av.VideoStream, stamps: set[int]) -> Packets:
    """Yield packets until all `stamps` have passed, and have the codec skip the others where nothing refers to them.

    Only H.264 marks such packets exactly. In HEVC, a higher temporal layer may still refer to them.
    """
    for packet in packets:
        stamp = _stamp(packet)
        if stream.codec_context.name == "h264":
            stream.codec_context.skip_frame = "DEFAULT" if stamp in stamps else "NONREF"
        yield packet
        stamps.discard(stamp)
        if not stamps:
            return


def _decoded(stream: av.VideoStream, packets: Packets, count: int | None) -> Iterator[tuple[int, av.VideoFrame | None]]:
    """Yield each picture with its timestamp, or with its number if they are counted from `count`.

    A picture is None from the first damage until the next keyframe, since the pictures between are built on it.
    """
    is_damaged, last = False, None
    stream.codec_context.flush_buffers()
    for packet in itertools.chain(packets, [None]):  # None draws out the pictures that the codec still holds.
        try:
            found = stream.codec_context.decode(packet)
        except av.FFmpegError as error:
            if isinstance(error, MemoryError):
                raise
            is_damaged, count = True, None if count is None else count + 1
            if last is not None:
                yield last + 1, None
            continue
        for picture in found:
            is_damaged = picture.is_corrupt or (is_damaged and not picture.key_frame)
            if (place := picture.pts if count is None else count) is not None:
                yield (last := place), None if is_damaged else picture
            if count is not None:
                count += 1


def _picture(frame: av.VideoFrame, reformatter: VideoReformatter) -> Image.Image:
    plane = reformatter.reformat(frame, format="rgb24", threads=1).planes[0]
    size, order = (plane.width, plane.height), -1 if plane.line_size < 0 else 1
    picture = Image.frombytes("RGB", size, memoryview(plane), "raw", "RGB", abs(plane.line_size), order)
    # `frame.side_data` would tie the frame in a cycle, and keep its pixels until a garbage collection.
    if matrix := SideDataContainer(frame).get("DISPLAYMATRIX"):  # type: ignore[call-arg]
        a, b, _, c, d = struct.unpack_from("=5i", bytes(matrix))
        most = max(map(abs, (a, b, c, d))) or 1
        signs = round(a / most), round(b / most), round(c / most), round(d / most)
        picture.getexif()[ExifTags.Base.Orientation] = _ORIENTATIONS.get(signs, 1)
    return picture
