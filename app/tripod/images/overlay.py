"""Draws a heat map over the crop that a model saw."""

from PIL import Image, ImageEnhance, ImageOps


def overlaid(image: Image.Image, heat: list[list[float]]) -> Image.Image:
    """Draw a heat map on an image. Cold parts are dimmed, and hot ones glow from red to yellow."""
    cells = Image.frombytes("L", (len(heat[0]), len(heat)), bytes(round(255 * value) for row in heat for value in row))
    smooth = cells.resize(image.size, Image.Resampling.BICUBIC)
    plain = image.convert("RGB")
    glowing = Image.blend(plain, ImageOps.colorize(smooth, "black", "yellow", "red"), 0.5)
    return Image.composite(glowing, ImageEnhance.Brightness(plain).enhance(0.5), smooth)
