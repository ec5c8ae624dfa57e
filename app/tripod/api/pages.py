"""The console, and Swagger UI on the OpenAPI document. Neither loads anything from another host."""

from importlib.resources import files

from fastapi import APIRouter, Response

from tripod.errors import RequestError

router = APIRouter(include_in_schema=False)

_FOLDER = files("tripod") / "console"
_SWAGGER = ("swagger-ui-bundle.js", "swagger-ui.css")
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' blob: data:; connect-src 'self'; "
        "media-src blob:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@router.get("/")
async def console() -> Response:
    return await static("index.html")


@router.get("/docs")
async def docs() -> Response:
    return await static("docs.html")


@router.get("/static/{name}")
async def static(name: str) -> Response:
    folder = files("fastapi_offline") / "static" if name in _SWAGGER else _FOLDER
    media_type = _TYPES.get(name.rpartition(".")[2])
    if media_type is None or name not in (entry.name for entry in folder.iterdir()):
        raise RequestError("not_found", "the console has no such file; open /")
    return Response((folder / name).read_bytes(), media_type=media_type, headers=_HEADERS)
