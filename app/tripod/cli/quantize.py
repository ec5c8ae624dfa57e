"""`tripod quantize`."""

import logging
from pathlib import Path
from typing import Annotated, Any

import typer

from tripod.cli.options import MODEL_FLAGS, JsonFlag, ModelArgument, settings_from, with_settings
from tripod.cli.output import print_json, print_table
from tripod.jobs.quantize import TIMED_BATCH, quantize_model
from tripod_backends.toolkit import size_text

log = logging.getLogger(__name__)

_POOR_AGREEMENT = 0.9


@with_settings(*MODEL_FLAGS)
def quantize(
    model: ModelArgument,
    images: Annotated[Path, typer.Option(metavar="DIR", help="Typical images; they need no labels.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The ONNX file to write.")],
    portable: Annotated[
        bool, typer.Option("--portable", help="Suit x86 CPUs without VNNI too, even if this one has it.")
    ] = False,
    as_json: JsonFlag = False,
    **flags: Any,
) -> None:
    """Write an int8 model for the CPU with its settings. A third of the images calibrate it and the rest check it.

    \b
    Example:
      tripod quantize birds.onnx --images samples/ -o birds-int8.onnx
    """
    report = quantize_model(settings_from(flags, model=[model]), images, output, portable=portable)
    if report["agreement"] < _POOR_AGREEMENT:
        log.warning(
            "int8 changes many of this model's answers; check its recipe with tripod eval, or keep the original"
        )
    if as_json:
        print_json(report)
        return
    suits = "any CPU" if report["portable"] else "CPUs with VNNI, and Arm; add --portable for older x86"
    rows = [
        ("wrote", f"{output} ({size_text(output.stat().st_size)}) and {output.with_suffix('.toml')}"),
        ("speed", f"{report['speedup']:.2f}x the original's, on the cpu at batch {TIMED_BATCH}"),
        ("same top-1", f"{report['agreement']:.1%} of {report['checked']} images not used for calibration"),
        ("suits", suits),
    ]
    print_table(None, rows)
