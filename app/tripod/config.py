"""Declares every setting once. The flags, the `TRIPOD_*` variables and the config file's keys follow from that."""

import logging
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt, SecretStr, ValidationError, model_validator
from pydantic_settings import BaseSettings, EnvSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from tripod.errors import UserError
from tripod.images.limits import DecodeLimits
from tripod.models.settings import ModelSettings, Preset
from tripod.sizes import MemoryLimit, parse_size
from tripod.text import nearest, read_text, read_toml
from tripod.validation import AnyCase, explain

log = logging.getLogger(__name__)


def _listed(value: Any) -> Any:
    entries = [value] if isinstance(value, str | int) else value
    if not isinstance(entries, list | tuple):
        return value
    return tuple(dict.fromkeys(part.strip() for entry in entries for part in str(entry).split(",") if part.strip()))


def _sources(value: Any) -> Any:
    """Keep the path of an existing model whole, since a path may hold a comma."""
    return (str(value),) if isinstance(value, str | Path) and Path(value).exists() else value


def _valid_limits(texts: tuple[str, ...]) -> tuple[str, ...]:
    for text in texts:
        MemoryLimit.parse(text)
    return texts


Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Sources = Annotated[
    tuple[str, ...], BeforeValidator(lambda v: _listed(v) if isinstance(v, str) else v), BeforeValidator(_sources)
]
Size = Annotated[PositiveInt, BeforeValidator(lambda value: parse_size(value) if isinstance(value, str) else value)]
Seconds = Annotated[float, Field(gt=0, le=1e9)]
Precision = Literal["fp32", "fp16", "bf16", "fast"]
Engine = Literal["auto", "onnxruntime", "torch", "openvino", "opencl"]
BatchSize = Annotated[int, Field(ge=1, le=1024)]


class ModelTable(ModelSettings):
    """The settings of one model, from a `[models.NAME]` table of the config file."""

    source: str | None = None
    devices: Names | None = None
    fallback: Names | None = None
    precision: Precision | None = None
    engine: Engine | None = None
    max_batch: BatchSize | None = None
    pinned: bool = False


def _about(default: Any, description: str) -> Any:
    return Field(default, description=description)


class Settings(AnyCase, BaseSettings):
    """All the settings of one server or command."""

    model_config = SettingsConfigDict(
        env_prefix="TRIPOD_", env_ignore_empty=True, enable_decoding=False, extra="forbid", frozen=True
    )

    model: Sources = _about((), "Files, folders or hub ids to serve, each optionally NAME=SOURCE.")
    device: Names = _about(("auto",), "Devices that share the load: auto, cpu, cuda[:N] or opencl[:N].")
    fallback: Names = _about((), "Devices that hold the model warm and answer only while no other can.")
    memory_limit: Annotated[Names, AfterValidator(_valid_limits)] = _about(
        (), "[DEVICE=]SIZE, such as 512MiB, 4GB or 50%. Without one, a device takes 80% of what is free."
    )
    precision: Precision = _about("fp32", "fp32, fp16, bf16, or fast for what the device runs fastest.")
    engine: Engine = _about(
        "auto", "What runs a model on cuda and cpu: onnxruntime, torch, openvino, opencl, or auto, which times them."
    )
    decode: Literal["auto", "cpu", "device"] = _about(
        "auto", "Where plain JPEGs are decoded: cpu, device (nvJPEG on cuda), or auto, which times both on cuda."
    )
    max_batch: BatchSize | None = _about(
        None, "Most images in a batch. Without it, cuda measures one of up to 128; other GPUs take 16, and a CPU 8."
    )
    labels: str | None = _about(None, "A label file, or imagenet.")
    recipe: Preset | None = _about(None, "A preprocessing preset: torchvision, caffe or inception.")
    architecture: str | None = _about(None, "The network for a state_dict: torchvision:NAME or timm:NAME.")
    load: Literal["startup", "on-demand"] = _about(
        "startup", "When models are loaded: startup, as far as they fit, or on-demand, by their first request."
    )
    idle_unload: Seconds | None = _about(None, "Unload a model that has had no request for this many seconds.")
    watch: bool = _about(False, "Follow the served files and folders for new, changed and removed models.")
    cache_limit: Size = _about(4 << 30, "What the cache of imported models may hold, unless more than that is in use.")

    host: str = _about("127.0.0.1", "The address to listen on.")
    port: Annotated[int, Field(ge=0, le=65535)] = _about(8000, "The port to listen on; 0 picks a free one.")
    grpc_port: Annotated[int, Field(ge=0, le=65535)] | None = _about(
        None, "Also serve the Open Inference Protocol over gRPC, on this port; 0 picks a free one."
    )
    api_key: SecretStr | None = _about(None, "A key that clients must send as a bearer token or in X-API-Key.")
    api_key_file: Path | None = _about(None, "A file that holds the key.")
    access_file: Path | None = _about(None, "A TOML file of named keys and their rights, which `tripod key` writes.")
    tls_cert: Path | None = _about(None, "A PEM certificate chain; turns HTTPS on.")
    tls_key: Path | None = _about(None, "Its private key, unless the certificate's file holds it.")
    cors_origin: Names = _about((), "Web origins whose pages may call the server.")
    allow_model_control: bool = _about(False, "Let clients load, replace and unload the served folder's models.")

    request_timeout: Seconds = _about(60, "Seconds that a request may take; its upload and its answer too.")
    upload_timeout: Seconds = _about(15, "Seconds that a client may send nothing of a request, or read nothing.")
    batch_timeout: Seconds = _about(15, "Seconds after which a silent worker, decoder or front is replaced.")
    max_queue: PositiveInt = _about(256, "Most requests admitted at once.")
    max_queue_bytes: Size = _about(192 << 20, "Most bytes of bodies, pixels and answers at once, besides one request.")
    max_body: Size = _about(64 << 20, "The largest request body, after decompression.")
    max_images: PositiveInt = _about(256, "Most images in a request.")
    max_frames: PositiveInt = _about(10_000, "Most frames that a request asks for, times their tiles or regions.")
    max_duration: Seconds = _about(DecodeLimits().max_seconds, "Most seconds in a video whose frames are asked for.")
    max_pixels: PositiveInt = _about(DecodeLimits().max_pixels, "Most pixels in an image.")
    decode_memory: Size = _about(DecodeLimits().memory_bytes, "Memory shared by all large images being decoded.")
    fronts: Annotated[int, Field(ge=1, le=64)] | None = _about(
        None, "HTTP processes on the one port. Without it, 1; with a GPU and over 4 cores, one for every 4, up to 8."
    )
    decoders: Annotated[int, Field(ge=1, le=256)] | None = _about(
        None, "Decoder processes. Without it, one for each core of the CPU quota, up to 16 for each front."
    )

    ready: Literal["any", "all", "primary"] = _about(
        "any", "Ready means that any model can answer, that all can, or that all can on a primary device."
    )
    exit_on_fallback: Seconds | None = _about(None, "Exit with status 3 after this many seconds on a fallback.")
    drain_delay: Annotated[float, Field(ge=0, le=3600)] = _about(
        0, "Seconds to keep accepting after SIGTERM, with readiness off, while a load balancer catches up."
    )
    log_format: Literal["text", "json"] = _about("text", "text or json.")
    log_level: Literal["debug", "info", "warning", "error"] = _about("info", "debug, info, warning or error.")
    access_log: bool = _about(False, "Log every request, not only failures and refusals.")
    prediction_log: Path | None = _about(None, "A file that gets a JSON line for each result, without its pixels.")

    tables: Mapping[str, ModelTable] = Field({}, exclude=True)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        """Turn pydantic's own sources off. `load_settings` merges them, as flags and variables can name the file."""
        return (init_settings,)

    @model_validator(mode="after")
    def _consistent(self) -> "Settings":
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        if self.api_key is not None and not self.api_key.get_secret_value().strip():
            raise ValueError("api_key is empty; give a key or leave it out")
        return self

    @property
    def needs_key(self) -> bool:
        """Whether the server admits only requests that hold an API key."""
        return any(each is not None for each in (self.api_key, self.api_key_file, self.access_file))

    def key(self) -> str | None:
        """Return the key that `api_key` gives, or that `api_key_file` holds now."""
        if self.api_key is not None:
            return self.api_key.get_secret_value().strip()
        if self.api_key_file is None:
            return None
        if key := read_text(self.api_key_file).strip():
            return key
        raise UserError(f"{self.api_key_file} is empty; write the API key into it")

    def for_every_model(self) -> dict[str, Any]:
        given = {"labels": self.labels, "recipe": self.recipe, "architecture": self.architecture}
        return ModelSettings.parse(given, "settings", Path.cwd()).given()


KEYS = tuple(name for name in Settings.model_fields if name != "tables")


TOPICS = {
    "model": "Models",
    "device": "Devices and speed",
    "labels": "Models",
    "host": "Network and access",
    "request_timeout": "Limits",
    "ready": "Readiness and logs",
}
"""The headings of `--help`. Each is given for the first of the settings in `KEYS` that it covers."""
_OTHER_VARIABLES = ("config", "cache_dir", "opencl_kernels", "opencl_tune_seconds")
# What Kubernetes and Docker set for each service whose name begins with tripod.
_SERVICE_LINK = re.compile(r"TRIPOD_(\w+_)?(SERVICE_HOST|SERVICE_PORT(_\w+)?|PORT_\d+_(TCP|UDP|SCTP)(_\w+)?)")


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """Merge the settings: flags win over variables, and those over the file that `config` or TRIPOD_CONFIG names."""
    given = {key: value for key, value in flags.items() if value is not None}
    path = given.pop("config", None) or os.environ.get("TRIPOD_CONFIG")
    values: dict[str, Any] = {}
    layers = [(str(path), _from_file(Path(path)))] if path else []
    for where, layer in [*layers, ("TRIPOD_* variables", _from_environment()), ("options", given)]:
        if "api_key_file" in layer and "api_key" not in layer:
            values.pop("api_key", None)
        values |= layer
        try:
            settings = Settings(**values)
        except ValidationError as error:
            if where == "options" or any(item["loc"] for item in error.errors()):
                raise explain(error, where, KEYS) from error
    return settings


def _from_environment() -> dict[str, Any]:
    values = EnvSettingsSource(Settings)()
    # Kubernetes and Docker links set TRIPOD_PORT=tcp://... wherever a service is called tripod.
    for key in ("port", "grpc_port"):
        if "://" in str(values.get(key)):
            log.warning("Ignoring TRIPOD_%s=%s, which is a service link and not a port", key.upper(), values.pop(key))
    known = [f"tripod_{key}" for key in (*KEYS, *_OTHER_VARIABLES)]
    for name, value in os.environ.items():
        is_link = _SERVICE_LINK.fullmatch(name) or (name.endswith("_PORT") and "://" in value)
        if name.upper().startswith("TRIPOD_") and name.lower() not in known and not is_link:
            log.warning("Ignoring %s, which is no setting; did you mean %s?", name, nearest(name, known).upper())
    return {key: value for key, value in values.items() if key in KEYS}


def _from_file(path: Path) -> dict[str, Any]:
    """Read the settings in a config file. Paths in the file are relative to its folder."""
    values = {key.replace("-", "_"): value for key, value in read_toml(path).items()}
    folder = path.absolute().parent
    tables = values.pop("models", {})
    if "tables" in values or not (isinstance(tables, dict) and all(isinstance(t, dict) for t in tables.values())):
        raise UserError(f'{path}: models are tables, written [models.NAME]; to list sources, write model = ["..."]')

    def near(location: Any) -> Any:
        return str(folder / location) if isinstance(location, str) and (folder / location).exists() else location

    for key in ("labels", "api_key_file", "access_file", "tls_cert", "tls_key", "model"):
        if key in values and (key, values[key]) != ("labels", "imagenet"):
            values[key] = [*map(near, values[key])] if isinstance(values[key], list) else near(values[key])
    if isinstance(values.get("prediction_log"), str):  # `near` would not find a log that has yet to be created.
        values["prediction_log"] = folder / values["prediction_log"]
    values["tables"] = {
        name: ModelTable.parse({**table, "source": near(table.get("source"))}, f"{path}, [models.{name}]", folder)
        for name, table in tables.items()
    }
    return values
