"""Times JPEGs through a model twice: decoded by the host's decoders, and decoded on the device."""

import time
from collections import deque
from collections.abc import Callable

from tripod.worker.autotuning.rounds import Timer, engine_timer
from tripod.worker.batcher import Resident
from tripod.worker.jpegs import decoded_on_cpu, described, sample_jpeg
from tripod_backends import Adapter, InferenceFailed, Scores
from tripod_backends.toolkit import host

# The width and height of ordinary photos, in those of the model's input.
_SIZES = [(2.2, 1.7), (1.7, 2.2), (2.2, 1.5), (2.9, 2.1)]
_BATCHES = 3


def decoding_timers(adapter: Adapter, resident: Resident) -> tuple[Timer, Timer]:
    """The host's way, whose pace is that of the slower of its decoders and the model, and then the device's way."""
    session, framing = resident.session, resident.order.device_framing
    assert session.jpeg_decoder and framing
    decoder, model = session.jpeg_decoder, engine_timer(adapter, resident, resident.loaded.seconds_per_image)
    files = [sample_jpeg(int(x * framing.width), int(y * framing.height), 2, 1) for x, y in _SIZES]
    batch = [files[place % len(files)] for place in range(resident.loaded.max_batch)]

    def on_host() -> float:
        started = time.thread_time()
        decoded_on_cpu(files, framing)
        return max((time.thread_time() - started) / len(files) / host.cpu_count(), model())

    def work() -> None:
        started: deque[Callable[[], Scores]] = deque()
        for _ in range(_BATCHES):
            if len(started) == session.in_flight:
                started.popleft()()
            places, pixels = decoder.decode([jpeg for data in batch if (jpeg := described(data, framing))])
            if len(places) < len(batch):
                raise InferenceFailed("the device could not decode a whole batch; raise --memory-limit")
            started.append(session.start(pixels))
        for collect in started:
            collect()

    return on_host, lambda: resident.lane.submit(adapter.elapsed_seconds, work).result() / (_BATCHES * len(batch))
