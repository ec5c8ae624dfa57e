"""Recognises a model file by its content, and says what a file is when it is no model."""

import json
import shlex
import zipfile
from pathlib import Path
from typing import Literal

from tripod.errors import UserError

FileFormat = Literal["onnx", "torchscript", "export", "state_dict", "tflite", "keras"]
SUFFIXES = (
    ".onnx",
    ".pt",
    ".pt2",
    ".pth",
    ".ts",
    ".torchscript",
    ".jit",
    ".ckpt",
    ".safetensors",
    ".tflite",
    ".keras",
    ".h5",
    ".hdf5",
)

_PICKLE_BYTES = 4 << 20
_CONVERT = "convert it to ONNX"
_OTHERS = {
    b"version https://git-lfs": "is a Git LFS pointer and not the file itself; run `git lfs pull` in its repository",
    b"<": "is a saved web page and not a model; download it again from the raw-file link",
    b"\x1f\x8b": "is a compressed archive; unpack it and name the model inside",
    b"{": "is a JSON file; name the folder that it is in, or the model file",
}


def sniff(path: Path) -> FileFormat:
    try:
        with path.open("rb") as file:
            head = file.read(64)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}; check the path and its permissions") from error
    if not head:
        raise UserError(f"{path} is empty; download or copy it again")
    if head.startswith(b"PK\x03\x04"):
        return _zip_format(path)
    if head[:2] in (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05") or head[4:9] == b"\0\0\0\0{":
        return "state_dict"  # A pickle from before torch 1.6, or safetensors.
    if head.startswith(b"\x08"):  # The first field of an ONNX model is its IR version.
        return "onnx"
    if head[4:8] == b"TFL3":
        return "tflite"
    if head.startswith(b"\x89HDF"):
        return "keras"
    for start, what in _OTHERS.items():
        if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(start):
            raise UserError(f"{path} {what}")
    raise UserError(
        f"{path} is damaged, or is not an ONNX, torch, TensorFlow Lite or Keras file; copy it again, or {_CONVERT}"
    )


def _zip_format(path: Path) -> FileFormat:
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except zipfile.BadZipFile as error:
        raise UserError(f"{path} is truncated or damaged; download or copy it again") from error
    if "archive_format" in names or "serialized_exported_program.json" in names:
        return "export"
    if "constants.pkl" in names:
        return "torchscript"
    if "data.pkl" in names:
        return "state_dict"
    if "model.weights.h5" in names:
        return "keras"
    raise UserError(f"{path} is a zip archive and not a model; unpack it and name the model inside")


def refuse_pickled_network(path: Path) -> None:
    """Raises an error that gives the export command if the file is a whole pickled network.

    Such a file names its Python classes but holds no code for them, so no flag can open it. Nothing is unpickled here.
    """
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                name = next((each for each in archive.namelist() if each.endswith("data.pkl")), "")
                head = archive.open(name).read(_PICKLE_BYTES) if name else b""
        else:
            with path.open("rb") as file:
                head = file.read(_PICKLE_BYTES if file.read(1) == b"\x80" else 0)
    except (OSError, zipfile.BadZipFile) as error:
        raise UserError(f"{path} is truncated or damaged; download or copy it again") from error
    if b"cultralytics.nn" in head:
        line = f"yolo export model={shlex.quote(str(path))} format=onnx"
    elif b"cmodels.yolo\n" in head:
        line = f"python export.py --weights {shlex.quote(str(path))} --include onnx"
    elif b"ctorch.nn.modules." in head and b"\0\0\0state_dict" not in head and b"_state_dictq" not in head:
        given, made = json.dumps(str(path)), json.dumps(str(path.with_suffix(".onnx")))
        code = (
            f'import torch; m = torch.load({given}, map_location="cpu", weights_only=False); '
            'm = m["model"] if isinstance(m, dict) else m; '
            f"torch.onnx.export(m.float().eval(), (torch.zeros(1, 3, 224, 224),), {made})"
        )
        line = f"python -c {shlex.quote(code)}"
    else:
        return
    raise UserError(
        f"{path} holds a whole network as Python objects, which need its own code to open. "
        f"Where that code is, export it to ONNX with: {line}"
    )
