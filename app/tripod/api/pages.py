"""The console's files, and the page that presents the OpenAPI document. Neither loads anything from another host."""

import json
from html import escape
from importlib.resources import files
from typing import Any

from fastapi import APIRouter, Request, Response

from tripod.errors import RequestError

router = APIRouter(include_in_schema=False)

_FOLDER = files("tripod") / "console"
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob:; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.get("/")
async def console() -> Response:
    return await static("index.html")


@router.get("/static/{name}")
async def static(name: str) -> Response:
    media_type = _TYPES.get(name.rpartition(".")[2])
    if media_type is None or name not in (entry.name for entry in _FOLDER.iterdir()):
        raise RequestError("not_found", "the console has no such file; open /")
    return Response((_FOLDER / name).read_bytes(), media_type=media_type, headers=_HEADERS)


@router.get("/docs")
async def docs(request: Request) -> Response:
    document = request.app.openapi()
    sections: dict[str, list[str]] = {}
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            sections.setdefault(operation["tags"][0], []).append(_operation(method, path, operation))
    sections["Bodies"] = [
        f'<details id="{escape(name)}"><summary><code>{escape(name)}</code></summary>{_schema(schema)}</details>'
        for name, schema in sorted(document["components"]["schemas"].items())
    ]
    content = "".join(
        f"<section><h2>{escape(title)}</h2>{''.join(parts)}</section>" for title, parts in sections.items()
    )
    page = (_FOLDER / "docs.html").read_text("utf-8").replace("<!-- content -->", content)
    return Response(page, media_type="text/html", headers=_HEADERS)


def _operation(method: str, path: str, operation: dict[str, Any]) -> str:
    rows = [(each["name"], escape(each.get("description", ""))) for each in operation.get("parameters", ())]
    if body := operation.get("requestBody"):
        rows.append(("body", escape(body["description"]) + _content(body)))
    rows += [(status, escape(each["description"]) + _content(each)) for status, each in operation["responses"].items()]
    listing = "".join(f"<dt><code>{escape(name)}</code></dt><dd>{text}</dd>" for name, text in rows)
    title = f"<code><b>{method.upper()}</b> {escape(path)}</code>"
    return f"<details><summary>{title}</summary><p>{escape(operation['description'])}</p><dl>{listing}</dl></details>"


def _content(described: dict[str, Any]) -> str:
    kinds = described.get("content", {}).items()
    return "".join(f"<div><code>{escape(kind)}</code> {_schema(each.get('schema', {}))}</div>" for kind, each in kinds)


def _schema(schema: dict[str, Any]) -> str:
    if name := escape(schema.get("$ref", "").rpartition("/")[2]):
        return f'<a href="#{name}">{name}</a>'
    return f"<pre>{escape(json.dumps(schema, indent=2))}</pre>" if schema.get("type") in ("object", "array") else ""
