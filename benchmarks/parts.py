"""Runs a benchmark that has several parts, of which the command line may name some."""

import tempfile
from pathlib import Path

from tripod_backends import host


def run_parts(parser, *functions):
    """Call each chosen function with the parsed arguments and an empty folder."""
    parts = {each.__name__: each for each in functions}
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    arguments = parser.parse_args()
    print(f"{host.processor_name()} with {host.cpu_count()} cores", flush=True)
    for name in arguments.parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](arguments, Path(folder))
