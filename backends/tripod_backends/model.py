"""What an adapter is told about a model, and the data it exchanges with the server."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from tripod_backends.load_state import LoadState

Batch = NDArray[Any]
"""uint8 pixels as [images, height, width, channels] in RGB order, or a ready float32 tensor in the model's layout."""

Scores = NDArray[np.float32]
"""The model's own output as [images, outputs], before any activation that Tripod adds."""

Layout = Literal["nchw", "nhwc"]
TorchFormat = Literal["torchscript", "export", "transformers", "timm", "state_dict"]


@dataclass(frozen=True, slots=True, kw_only=True)
class ImageInput:
    """The model's input. Its channel c is `pixel[c] * scale[c] + bias[c]`, after swapping to BGR if `bgr`."""

    name: str
    height: int
    width: int
    channels: int = 3
    layout: Layout = "nchw"
    dtype: str = "float32"
    bgr: bool = False
    scale: tuple[float, ...] = (1.0,)
    bias: tuple[float, ...] = (0.0,)

    def shape(self, images: int) -> tuple[int, int, int, int]:
        """Return the shape of the model's input tensor for this many images."""
        if self.layout == "nchw":
            return images, self.channels, self.height, self.width
        return self.pixel_shape(images)

    def pixel_shape(self, images: int) -> tuple[int, int, int, int]:
        """Return the shape of a batch of this many images as uint8 pixels."""
        return images, self.height, self.width, self.channels

    def tensor(self, batch: Batch) -> NDArray[Any]:
        """Convert a batch to the tensor that the model takes, on the host."""
        if batch.dtype == np.uint8:
            pixels = batch[..., ::-1] if self.bgr else batch
            scale, bias = np.array(self.scale, np.float32), np.array(self.bias, np.float32)
            if self.layout == "nchw":
                pixels, scale, bias = pixels.transpose(0, 3, 1, 2), scale[:, None, None], bias[:, None, None]
            batch = np.empty(pixels.shape, np.float32)
            # One image stays in the processor's cache between the steps, and only a contiguous cast is vectorised.
            for image, values in zip(pixels, batch, strict=True):
                values[:] = np.ascontiguousarray(image)
                values *= scale
                values += bias
        if self.dtype == "uint8":
            batch = np.rint(batch).clip(0, 255)
        return np.ascontiguousarray(batch, dtype=self.dtype)

    def sample(self, images: int, seed: int = 0) -> NDArray[np.uint8]:
        """Return seeded pixels for warm-up and checks: coloured blocks, as all noise looks alike to a classifier."""
        rng = np.random.default_rng(seed)
        blocks = rng.integers(0, 224, (images, 4, 4, self.channels), dtype=np.uint8)
        rows, columns = np.arange(self.height) * 4 // self.height, np.arange(self.width) * 4 // self.width
        grain = rng.integers(0, 32, self.pixel_shape(images), dtype=np.uint8)
        return np.ascontiguousarray(blocks[:, rows][:, :, columns] + grain, dtype=np.uint8)


@dataclass(frozen=True, slots=True, kw_only=True)
class TorchSource:
    """Where torch finds the model. `architecture` is like `torchvision:resnet50`, for a state_dict."""

    format: TorchFormat
    path: Path
    architecture: str | None = None
    features: str | None = None
    """The name of the submodule whose input is the embedding. See `Adapter.extracts_features`.

    The session appends that input to each image's scores, averaged over its tokens or over its height and width.
    """


@dataclass(frozen=True, slots=True, kw_only=True)
class Model:
    """One model, ready to load. At least one of `onnx_path` and `torch` is set.

    The ONNX file has exactly one input and one output. `fixed_batch` is set when its batch size could not be freed,
    and `torch_fixed_batch` when the torch module's is wired in. The byte counts are estimates, for fp32.
    """

    name: str
    input: ImageInput
    outputs: int
    """How many values a session returns for each image: the scores, and then the embedding if there is one."""
    onnx_path: Path | None = None
    torch: TorchSource | None = None
    fixed_batch: int | None = None
    torch_fixed_batch: int | None = None
    weight_bytes: int = 0
    activation_bytes_per_image: int = 0
    quantised: bool = False
    max_batch: int = 8
    precision: str = "fp32"
    engine: str = "auto"
    memo: LoadState = field(default_factory=LoadState)
    """What Tripod and the model's earlier loads on this device tell this load."""
    variant: str | None = None
    """The name of the variant to load. If it is None, the adapter loads the variant that is quickest to start."""
    tflite_path: Path | None = None
    """A TensorFlow Lite file that could not be converted to ONNX. Only the `cpu` backend is given such a model."""
