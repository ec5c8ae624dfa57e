"""Images whose quadrants have known colours."""

import io
from functools import cache
from importlib.resources import files

import numpy as np
from PIL import Image

COLOURS = np.array([[220, 30, 40], [20, 200, 60], [30, 50, 210], [240, 230, 50]], np.uint8)


def picture(colours=COLOURS, width=96, height=64):
    grid = np.asarray(colours, np.uint8).reshape(2, 2, -1)
    return Image.fromarray(grid.repeat(height // 2, 0).repeat(width // 2, 1).squeeze())


def encoded(image=None, kind="PNG", **options):
    file = io.BytesIO()
    (image or picture()).save(file, kind, **options)
    return file.getvalue()


def means(colours=COLOURS):
    """What `graphs.quadrants` answers."""
    return np.asarray(colours, float).T.ravel()


@cache
def flat(value):
    """One grey, which resizing cannot change."""
    return encoded(Image.new("RGB", (16, 16), (value,) * 3))


def photo(name):
    """chelsea.png, a cat, and coffee.png come with scikit-image."""
    return files("skimage") / "data" / name
