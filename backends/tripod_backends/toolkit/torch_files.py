"""For importing: opening torch models."""

from tripod_backends.engines.checkpoints import saved_classes
from tripod_backends.engines.torch_errors import translated
from tripod_backends.engines.torch_modules import Classifier, open_module

__all__ = ["Classifier", "open_module", "saved_classes", "translated"]
