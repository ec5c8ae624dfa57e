"""Turns settings into a command's flags, so that each is declared once, in `config.py`."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_origin

import typer
from typer.core import TyperCommand

from tripod import logs
from tripod.config import KEYS, TOPICS, Settings, load_settings
from tripod.text import shown

Command = TypeVar("Command", bound=Callable[..., None])

MODEL_FLAGS = ("labels", "recipe", "architecture")
DEVICE_FLAGS = ("device", "precision", "engine", "memory_limit", "max_batch", "batch_timeout")

ModelArgument = Annotated[str, typer.Argument(metavar="MODEL", help="A model file, a folder or a hub id.")]
OptionalModel = Annotated[
    str | None,
    typer.Argument(metavar="[MODEL]", help="A model file, a folder or a hub id; microsoft/resnet-50 if none."),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print JSON.")]


class ByTopic(TyperCommand):
    """A command whose `--help` groups its flags under the topics of their settings."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        topic = "Models"
        for parameter in self.get_params(ctx):
            name = parameter.name or ""
            topic = TOPICS.get(name, topic) if name in (*KEYS, "models") else "Others"
            if record := parameter.get_help_record(ctx):
                sections.setdefault(topic, []).append(record)
        for topic, records in sections.items():
            with formatter.section(topic):
                formatter.write_dl(records)


def with_settings(*keys: str) -> Callable[[Command], Command]:
    """Gives a command, which must end in `**flags`, a flag for each key and `--config`."""

    def decorate(command: Command) -> Command:
        signature = inspect.signature(command)
        own = [each for each in signature.parameters.values() if each.kind is not each.VAR_KEYWORD]
        config = Annotated[Path | None, typer.Option(help="A TOML file of settings.", metavar="FILE")]
        annotations = {key: _flag(key) for key in keys} | {"config": config}
        added = [
            inspect.Parameter(key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            for key, annotation in annotations.items()
        ]
        command.__signature__ = signature.replace(parameters=[*own, *added])  # type: ignore[attr-defined]
        command.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
        return command

    return decorate


def _flag(key: str) -> Any:
    """Return the annotation that declares a setting's flag.

    The flag's value stays text, so that `Settings` checks it as it checks environment variables and the config file.
    """
    field = Settings.model_fields[key]
    name = f"--{key.replace('_', '-')}"
    default = shown(field.default)
    about = f"{field.description}{f' [default: {default}]' if default and field.annotation is not bool else ''}"
    if field.annotation is bool:
        return Annotated[bool | None, typer.Option(f"{name}/--no-{name[2:]}", help=about, show_default=False)]
    kind = list[str] if get_origin(field.annotation) is tuple else str
    return Annotated[kind | None, typer.Option(name, help=about, metavar=key.rpartition("_")[2].upper())]


def settings_from(flags: dict[str, Any], **more: Any) -> Settings:
    """Load the settings from a command's flags and from `more`, and set up logging as they say."""
    logs.configure()
    settings = load_settings({key: value for key, value in (flags | more).items() if value != []})
    logs.configure(settings.log_format, settings.log_level)
    return settings
