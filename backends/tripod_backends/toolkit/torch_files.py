"""For importing: opening torch models."""

from tripod_backends.engines.checkpoints import Checkpoint, open_checkpoint
from tripod_backends.engines.hub_modules import Backbone, ImageTower
from tripod_backends.engines.torch_errors import translated
from tripod_backends.engines.torch_modules import Classifier, open_module, pooled

__all__ = [
    "Backbone",
    "Checkpoint",
    "Classifier",
    "ImageTower",
    "open_checkpoint",
    "open_module",
    "pooled",
    "translated",
]
