"""For importing: opening torch models."""

from tripod_backends.engines.checkpoints import saved_classes
from tripod_backends.engines.hub_modules import Backbone, ImageTower
from tripod_backends.engines.torch_errors import translated
from tripod_backends.engines.torch_modules import Classifier, open_module, pooled

__all__ = ["Backbone", "Classifier", "ImageTower", "open_module", "pooled", "saved_classes", "translated"]
