"""Times JPEGs through a model twice: decoded by the host's decoders, and decoded on the device."""

import time
from typing import Any

from tripod.worker.autotuning.rounds import Timer, engine_timer
from tripod.worker.batcher import Resident
from tripod.worker.jpegs import decoded_on_cpu, described, sample_jpeg
from tripod_backends import Adapter, InferenceFailed
from tripod_backends.toolkit import host, run_batches

# The width and height of ordinary photos, in those of the model's input.
_SIZES = [(2.2, 1.7), (1.7, 2.2), (2.2, 1.5), (2.9, 2.1)]
_BATCHES = 3


def decoding_timers(adapter: Adapter, resident: Resident) -> tuple[Timer, Timer]:
    """Returns two timers: one for JPEGs that the host decodes, and one for JPEGs that the device decodes.

    The host's pace is that of its decoders or of the model, whichever is slower.
    """
    session, framing = resident.session, resident.load_request.device_framing
    assert session.jpeg_decoder and framing
    decoder, model = session.jpeg_decoder, engine_timer(adapter, resident, resident.loaded.seconds_per_image)
    files = [sample_jpeg(int(x * framing.width), int(y * framing.height), 2, 1) for x, y in _SIZES]
    batch = [files[place % len(files)] for place in range(resident.loaded.max_batch)]

    def on_host() -> float:
        started = time.thread_time()
        decoded_on_cpu(files, framing)
        return max((time.thread_time() - started) / len(files) / host.cpu_count(), model())

    def decoded() -> Any:
        places, pixels = decoder.decode([jpeg for data in batch if (jpeg := described(data, framing))])
        if len(places) < len(batch):
            raise InferenceFailed("the device could not decode a whole batch; raise --memory-limit")
        return pixels

    def work() -> None:
        run_batches(session, (decoded() for _ in range(_BATCHES)))

    return on_host, lambda: resident.thread.submit(adapter.elapsed_seconds, work).result() / (_BATCHES * len(batch))
