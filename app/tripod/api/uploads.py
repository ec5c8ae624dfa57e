"""Finds the images in a body: raw, multipart or JSON. The bytes decide, since clients label bodies carelessly."""

import binascii
import codecs
import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

import orjson
from python_multipart.multipart import MultipartParser, parse_options_header

from tripod.errors import RequestError
from tripod.images.signatures import is_file_name, is_image_or_video, is_url
from tripod.inference.output_options import SAMPLING_OPTIONS
from tripod.inference.request import ImageFile, Unreadable, Upload
from tripod.models.words import MOST_CLASSES

_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_DATA_URL = re.compile(rb"\s*data:[^,]{0,200},")
_BOUNDARY = re.compile(rb"(?:\r\n)?--([ -~]{1,200})\r\n")
_FORM_FIELD = re.compile(rb"(?:data|body|image)=")
QUERY_ONLY = ("model", "top_k", "device")
_JSON_SHAPE = 'send {"images": ["<base64>", ...]}'
_TEXT_FIELDS = ("class", "classes", "region", "min_score", "version", *SAMPLING_OPTIONS)
# Text fields beside the files.
_SPARE_PARTS = 64
# A JSON string, with the colon that would make it a key; or a comma or bracket outside any string.
_JSON_TOKEN = re.compile(rb"""("(?:[^"\\]++|\\.)*+"?)(\s*+:)?|[,\[\]{}]""", re.DOTALL)


class Body(NamedTuple):
    """The images, and the other keys of a JSON body or the parameters among a form's fields."""

    uploads: list[Upload]
    parameters: Mapping[str, Any] = {}


def find_images(body: bytes, content_type: str, max_images: int, fields: Collection[str] = ()) -> Body:
    """Return a body's images, or raise if it has none.

    If a form has one of the `fields`, its other parts are passed over.
    """
    if is_image_or_video(body) or not body:
        return Body([ImageFile(body)])
    parameters: dict[str, Any] = {}
    kind, options = parse_options_header(content_type)
    opening = _BOUNDARY.match(body)
    if opening or (kind == b"multipart/form-data" and options.get(b"boundary")):
        boundary = opening[1].rstrip() if opening else options[b"boundary"]
        uploads, parameters = _multipart(body, boundary, max_images, fields)
    elif body[:64].removeprefix(codecs.BOM_UTF8).lstrip().startswith((b"{", b"[")):
        uploads, parameters = _json(body.removeprefix(codecs.BOM_UTF8), max_images)
    else:
        field = _FORM_FIELD.match(body)
        uploads = [ImageFile(_image_in_text(unquote_to_bytes(body[field.end() :]) if field else body) or body)]
    if not uploads:
        raise RequestError("empty_image", "the request holds no image; send one with curl -F image=@FILE")
    check_count(len(uploads), max_images)
    return Body(uploads, parameters)


def check_count(images: int, max_images: int) -> None:
    if images > max_images:
        raise _too_many("images", max_images)


def from_base64(text: bytes) -> Upload:
    """Decode an image from base64, which may be a data URL, wrapped, URL-safe or unpadded."""
    if is_url(text) or is_file_name(text):
        return ImageFile(text)  # The decoder says what to send instead.
    if prefix := _DATA_URL.match(text):
        text = text[prefix.end() :]
    text = text.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return ImageFile(binascii.a2b_base64(text + b"=" * (-len(text) % 4), strict_mode=True))
    except binascii.Error as error:
        detail = f"the image is not valid base64 ({error}); encode the file's bytes again"
        return Unreadable(RequestError("bad_request", detail))


def _image_in_text(text: bytes) -> bytes | None:
    file = from_base64(text)
    return file.data if isinstance(file, ImageFile) and is_image_or_video(file.data) else None


def _json(body: bytes, max_images: int) -> tuple[list[Upload], dict[str, Any]]:
    # Parsed JSON can take many times the memory of its text, so a body with too many values is not parsed.
    most_values = 6 * max_images + 8 * MOST_CLASSES
    if body.count(b",") > most_values and (key := _overfull_key(body, most_values)) is not None:
        raise _too_many(key, max_images)
    try:
        value = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise RequestError("bad_request", f"the body is not valid JSON ({error}); {_JSON_SHAPE}") from error
    images = value.get("images") if isinstance(value, dict) else None
    if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
        raise RequestError("bad_request", f"the JSON has no list of base64 strings called images; {_JSON_SHAPE}")
    _refuse_parameters(value)
    check_count(len(images), max_images)
    del value["images"]
    return [from_base64(image.encode()) for image in images], value


def _overfull_key(body: bytes, most_values: int) -> str | None:
    """The top-level key with the most values, if the JSON holds over `most_values`. It is read no further than that."""
    values: Counter[bytes] = Counter()
    key, depth, commas = b"", 0, 0
    for tokens, found in enumerate(_JSON_TOKEN.finditer(body)):
        if found[1] is None:
            depth += (found[0] in b"[{") - (found[0] in b"]}")
            commas += found[0] == b","
        elif found[2] and depth == 1:
            key = found[1][1:-1][:40]
        values[key] += 1
        if commas > most_values or tokens > 4 * most_values:
            return values.most_common(1)[0][0].decode(errors="replace")
    return None


def _too_many(key: str, max_images: int) -> RequestError:
    """The refusal of a body that is too full to be parsed. `key` is the key or the field that fills it."""
    if key == "classes":
        detail = f"a request may hold {MOST_CLASSES} classes and this one holds more; give fewer"
    elif key in ("images", "region"):
        what = "regions" if key == "region" else key
        detail = f"a request may hold {max_images} {what} and this one holds more; split it, or raise --max-images"
    else:
        where = f" under {key!r}" if key else ""
        detail = (
            f"the body holds too many values{where}; "
            f"send only this route's parameters, and up to {max_images} images (--max-images)"
        )
    return RequestError("too_large", detail)


def _refuse_parameters(names: Collection[str]) -> None:
    for name in QUERY_ONLY:
        if name in names:
            raise RequestError("bad_request", f"{name} belongs in the URL and not in the body; write ?{name}=...")


@dataclass(slots=True)
class _Part:
    """One part of a form, as it is read."""

    field: str
    file_name: str | None
    pieces: list[bytes]


def _multipart(
    body: bytes, boundary: bytes, max_images: int, fields: Collection[str]
) -> tuple[list[Upload], dict[str, Any]]:
    parts = _parts(body, boundary, max_images)
    parts = [part for part in parts if part.field in fields] or parts
    parameters: dict[str, Any] = {}
    _refuse_parameters([part.field for part in parts if part.file_name is None])
    uploads: list[Upload] = []
    texts: list[Upload] = []
    for part in parts:
        data = b"".join(part.pieces)
        if part.file_name == "" and not data:  # A browser's file input that was left empty.
            continue
        if part.file_name is None and part.field in _TEXT_FIELDS:
            if text := data.decode(errors="replace"):
                is_repeated = part.field in ("classes", "region")
                parameters[part.field] = [*parameters.get(part.field, ()), text] if is_repeated else text
            continue
        data = data if is_image_or_video(data) else _image_in_text(data) or data
        meant = (
            part.file_name is not None or is_image_or_video(data) or is_file_name(data) or is_url(data) or b"\0" in data
        )
        (uploads if meant else texts).append(ImageFile(data, part.file_name or None))
        if not meant and data:
            parameters[part.field] = None  # To be named as unknown.
    return uploads or texts[:1], parameters


def _parts(body: bytes, boundary: bytes, max_images: int) -> list[_Part]:
    parts: list[_Part] = []
    header = [b"", b""]
    ended = False

    def begin() -> None:
        if len(parts) > 2 * max_images + MOST_CLASSES + _SPARE_PARTS + 1:
            keys = (part.field if part.file_name is None and part.field in _TEXT_FIELDS else "images" for part in parts)
            raise _too_many(Counter(keys).most_common(1)[0][0], max_images)
        parts.append(_Part("", None, []))

    def add_to_header(index: int) -> Any:
        def add(data: bytes, start: int, end: int) -> None:
            header[index] += data[start:end]

        return add

    def end_header() -> None:
        if header[0].lower() == b"content-disposition":
            options = parse_options_header(header[1])[1]
            parts[-1].field = options.get(b"name", b"").decode(errors="replace")
            parts[-1].file_name = options[b"filename"].decode(errors="replace") if b"filename" in options else None
        header[:] = b"", b""

    def end() -> None:
        nonlocal ended
        ended = True

    try:
        parser = MultipartParser(
            boundary,
            {
                "on_part_begin": begin,
                "on_header_field": add_to_header(0),
                "on_header_value": add_to_header(1),
                "on_header_end": end_header,
                "on_part_data": lambda data, start, end: parts[-1].pieces.append(data[start:end]),
                "on_end": end,
            },
        )
        parser.write(body[max(0, body.find(b"--" + boundary)) :])
    except (ValueError, LookupError, TypeError) as error:
        raise RequestError(
            "bad_request", f"the multipart body is malformed ({error}); let your client build it"
        ) from error
    if not ended and not body.lstrip().startswith(b"--" + boundary + b"--"):
        raise RequestError("bad_request", "the multipart body ends before its last boundary; send it again")
    return parts
