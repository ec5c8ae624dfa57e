"""Every name that a release offers. Run as a module, it prints them for `tests/project/released.txt`."""

import asyncio
import dataclasses
import inspect
import re
from importlib import import_module

import typer

from tripod import cli
from tripod.api.app import create_app
from tripod.api.metrics import ServerCollector
from tripod.config import KEYS, ModelTable, Settings
from tripod.inference.service import Service


def _fields(schema, schemas, path):
    schema = schemas[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    for name, inner in schema.get("properties", {}).items():
        yield f"{path}.{name}"
        yield from _fields(inner, schemas, f"{path}.{name}")
    for inner in [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *filter(None, [schema.get("items")])]:
        yield from _fields(inner, schemas, path)


def _http():
    document = create_app(Service(Settings()).front).openapi()
    schemas = document["components"]["schemas"]
    for path, methods in document["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield f"route {route}"
            yield from (f"parameter {route} {each['name']}" for each in operation.get("parameters", ()))
            for content in operation["responses"]["200"].get("content", {}).values():
                yield from _fields(content.get("schema", {}), schemas, f"field {route} ")
    yield from _fields(schemas["Problem"], schemas, "field error ")
    yield from (f"code {code}" for code in schemas["Problem"]["properties"]["code"]["enum"])


def metric_families():
    front = Service(Settings()).front
    return ServerCollector(front, asyncio.run(front.supervisor.server_snapshot())).collect()


def _metrics():
    for family in metric_families():
        yield f"metric {family.name} {family.type}"


def _python():
    for package in map(import_module, ("tripod", "tripod_backends")):
        for name in package.__all__:
            value, full = getattr(package, name), f"python {package.__name__}.{name}"
            yield full
            own = getattr(value, "__module__", "").startswith("tripod")
            members = dict(inspect.getmembers(value, inspect.isroutine)) if own and inspect.isclass(value) else {}
            functions = {
                f"{full}.{key}": each for key, each in members.items() if not re.match("_|add_note|with_tr", key)
            }
            if own and not (inspect.isclass(value) and issubclass(value, Exception)):
                functions[full] = value
            for label, function in functions.items():
                yield label
                for parameter in inspect.signature(function).parameters.values():
                    is_needed = parameter.default is parameter.empty
                    yield f"{label}({parameter.name}{'' if is_needed else '=...'})"
            if dataclasses.is_dataclass(value):
                yield from (f"{full}.{field.name}" for field in dataclasses.fields(value))


def names():
    found = {*_http(), *_metrics(), *_python()}
    found |= {f"setting {key}" for key in KEYS} | {f"model setting {key}" for key in ModelTable.model_fields}
    for name, command in typer.main.get_command(cli.create_app()).commands.items():
        flags = (flag for each in command.params for flag in (*each.opts, *each.secondary_opts) if flag[0] == "-")
        found |= {f"command {name}", *(f"flag {name} {flag}" for flag in flags)}
    return found


if __name__ == "__main__":
    print(*sorted(names()), sep="\n")
