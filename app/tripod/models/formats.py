"""Recognises a model file by its content, and says what a file is when it is no model."""

import zipfile
from pathlib import Path
from typing import Literal

from tripod.errors import UserError

FileFormat = Literal["onnx", "torchscript", "export", "state_dict"]
SUFFIXES = (".onnx", ".pt", ".pt2", ".pth", ".ts", ".torchscript", ".jit", ".ckpt", ".safetensors")

_CONVERT = "convert it to ONNX"
_OTHERS = {
    b"version https://git-lfs": "is a Git LFS pointer and not the file itself; run `git lfs pull` in its repository",
    b"<": "is a saved web page and not a model; download it again from the raw-file link",
    b"\x89HDF": f"is a Keras HDF5 file; {_CONVERT} with tf2onnx",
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
        raise UserError(f"{path} is a TensorFlow Lite file; {_CONVERT} with tf2onnx")
    for start, what in _OTHERS.items():
        if head.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(start):
            raise UserError(f"{path} {what}")
    raise UserError(
        f"{path} is damaged, or is not an ONNX, TorchScript, torch.export or checkpoint file; "
        f"copy it again, or {_CONVERT}"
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
        raise UserError(f"{path} is a Keras file; {_CONVERT} with model.export(..., format='onnx')")
    raise UserError(f"{path} is a zip archive and not a model; unpack it and name the model inside")
