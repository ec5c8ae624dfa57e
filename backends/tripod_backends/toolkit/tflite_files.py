"""For importing: running TensorFlow Lite files."""

from tripod_backends.engines.litert import LiteModel

__all__ = ["LiteModel"]
