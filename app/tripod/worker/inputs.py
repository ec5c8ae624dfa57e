"""Turns a batch's jobs into the input that its session takes."""

from typing import Any

import numpy as np

from tripod.processes.frames import Data
from tripod.worker.link import FrontLink
from tripod.worker.messages import LoadRequest
from tripod.worker.queue import Batch, Job
from tripod_backends import Session


def gathered(batch: Batch[FrontLink], load_request: LoadRequest, session: Session) -> np.ndarray:
    """Reads the batch's images straight into the memory that the session computes or uploads from."""
    image, count = load_request.model.input, len(batch.jobs)
    if batch.form == "tensor":
        images = session.input_buffer(image.shape(count), np.float32)
    else:
        images = session.input_buffer(image.pixel_shape(count), np.uint8)
    view, size_bytes = images.data.cast("B"), images[0].nbytes
    for place, job in enumerate(batch.jobs):
        job.front.copy(job.payload, view[place * size_bytes : (place + 1) * size_bytes])
    return images


def decoded(batch: Batch[FrontLink], load_request: LoadRequest, session: Session) -> tuple[list[Job[FrontLink]], Any]:
    """Decodes a batch's JPEGs on the device. Returns the jobs that succeeded, and their pixels."""
    from tripod.worker.jpegs import described

    assert session.jpeg_decoder and load_request.device_framing
    readable = [
        (job, jpeg)
        for job in batch.jobs
        if isinstance(job.payload, Data) and (jpeg := described(bytes(job.payload), load_request.device_framing))
    ]
    places, images = session.jpeg_decoder.decode([jpeg for _, jpeg in readable])
    return [readable[place][0] for place in places], images
