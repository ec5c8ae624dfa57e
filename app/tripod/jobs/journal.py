"""The file that holds a job's rows while it runs, for formats that cannot be read until they are finished."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path

from tripod.jobs.layout import Layout, Row
from tripod.jobs.origin import ORIGIN_FIELDS
from tripod.jobs.output_files import replacing
from tripod.jobs.writers import decoded, encoded

_BATCH_BYTES = 1 << 18


class Journal:
    """`OUTPUT.partial`: a line that names the columns, and then a line of JSON for each row.

    Later releases resume it, so the meaning of its lines must not change.
    """

    def __init__(self, output: Path) -> None:
        self.path = output.with_name(f"{output.name}.partial")
        self.origin: Row = {}
        """The model that the rows name, once `batches` has read them."""

    def start_from(self, rows: Iterable[Row], layout: Layout) -> None:
        """Make the journal from the rows of a finished file. It appears only once it holds them all."""
        with replacing(self.path) as path, path.open("w", encoding="utf-8", newline="") as file:
            file.write(layout.heading())
            for row in rows:
                file.write(json.dumps(row | {"embedding": encoded(row["embedding"])} if layout.embed else row) + "\n")

    def batches(self) -> Iterator[list[Row]]:
        """Yield the whole rows, a few at a time. An embedding is a numpy array."""
        with self.path.open("rb") as file:
            file.readline()
            while rows := [json.loads(line) for line in file.readlines(_BATCH_BYTES) if line.endswith(b"\n")]:
                self.origin = {key: rows[-1][key] for key in ORIGIN_FIELDS if key in rows[-1]} or self.origin
                yield [row | {"embedding": decoded(row["embedding"])} if "embedding" in row else row for row in rows]
