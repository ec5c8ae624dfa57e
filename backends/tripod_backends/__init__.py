"""Tripod's adapters. The names exported here are the interface for writing one; every submodule is private."""

import os

from tripod_backends.errors import BackendError, DeviceLost, InferenceFailed, OutOfMemory, Unavailable, UnsupportedModel
from tripod_backends.jpegs import Jpeg, JpegDecoder, JpegGeometry
from tripod_backends.load_state import LoadState, RestartRequired
from tripod_backends.model import Batch, ImageInput, Model, Scores, TorchSource
from tripod_backends.seam import API_VERSION, Adapter, Device, Limits, Memory, Session
from tripod_backends.selection import select_device
from tripod_backends.variants import Candidate, Variant

# Both libraries read these as they load, so this is the one place that is always early enough.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

__all__ = [
    "API_VERSION",
    "Adapter",
    "BackendError",
    "Batch",
    "Candidate",
    "Device",
    "DeviceLost",
    "ImageInput",
    "InferenceFailed",
    "Jpeg",
    "JpegDecoder",
    "JpegGeometry",
    "Limits",
    "LoadState",
    "Memory",
    "Model",
    "OutOfMemory",
    "RestartRequired",
    "Scores",
    "Session",
    "TorchSource",
    "Unavailable",
    "UnsupportedModel",
    "Variant",
    "select_device",
]
