"""Resizes the kept region of an image."""

from PIL import Image

from tripod.images.geometry import Framing


def resize(image: Image.Image, box: tuple[float, float, float, float], framing: Framing) -> bytes:
    return image.resize((framing.width, framing.height), Image.Resampling[framing.interpolation.upper()], box).tobytes()
