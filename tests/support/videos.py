"""Made-up videos whose colour changes each second."""

import io
from fractions import Fraction

import av
import numpy as np

RATE = 10
_COLOURS = [(220, 30, 40), (20, 200, 60), (30, 50, 210), (240, 230, 50), (20, 210, 220), (200, 40, 200)]


def colour_at(seconds):
    return _COLOURS[int(seconds + 1e-6) % len(_COLOURS)]


def grey_of(number):
    return 20 + number * 37 % 220


def pixels_of(number, seconds, size=(96, 64)):
    """A frame in the colour of its second, whose top left quarter has a grey that tells it from its neighbours."""
    pixels = np.full((size[1], size[0], 3), colour_at(seconds), np.uint8)
    pixels[: size[1] // 2, : size[0] // 2] = grey_of(number)
    return pixels


def video(
    container="mp4", codec="libx264", seconds=4, *, times=None, draw=pixels_of, prepare=None, muxer=None, **options
):
    """Return a video's bytes. `times` replaces the steady rate, and `prepare(stream)` runs before the first frame."""
    tick = Fraction(1, RATE if times is None else 1000)
    times = [number / RATE for number in range(seconds * RATE)] if times is None else times
    file = io.BytesIO()
    with av.open(file, "w", container, muxer or {}) as output:
        stream = output.add_stream(codec, RATE, {key: str(value) for key, value in options.items()})
        stream.height, stream.width = draw(0, 0).shape[:2]
        stream.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        stream.codec_context.time_base, stream.codec_context.thread_count = tick, 1
        if prepare:
            prepare(stream)
        for number, at in enumerate(times):
            frame = av.VideoFrame.from_ndarray(draw(number, at - times[0]), "rgb24")
            space = av.video.reformatter.Colorspace.ITU709 if stream.codec_context.colorspace == 1 else None
            frame = frame.reformat(format=stream.pix_fmt, dst_colorspace=space)
            frame.pts, frame.time_base = round(at / tick), tick
            output.mux(stream.encode(frame))
        output.mux(stream.encode())
    return file.getvalue()


def index_first(data):
    """Remux an MP4 in fragments, as cameras and streams write it, so that its first part plays without the rest."""
    file, flags = io.BytesIO(), {"movflags": "frag_keyframe+empty_moov"}
    with av.open(io.BytesIO(data)) as source, av.open(file, "w", "mp4", flags) as output:
        stream = output.add_stream_from_template(source.streams.video[0])
        for packet in source.demux():
            if packet.size:
                packet.stream = stream
                output.mux(packet)
    return file.getvalue()
