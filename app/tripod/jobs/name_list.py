"""A list of names that is kept on disk, so that a job's memory does not grow with the number of its images."""

import sqlite3
import weakref
from collections.abc import Iterable, Iterator

from tripod.errors import UserError


class NameList:
    """Names in the order in which they were added, with a quick test for membership.

    They are in a temporary SQLite database, which has no path and goes with its process, however that ends.
    """

    def __init__(self, names: Iterable[str] = ()) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        weakref.finalize(self, self._database.close)
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -512;"  # A negative size is in KiB.
            "CREATE TABLE names (name BLOB); CREATE INDEX by_name ON names (name);"
        )
        self._count = 0
        for name in names:
            self.append(name)

    def append(self, name: str) -> None:
        try:
            self._database.execute("INSERT INTO names VALUES (?)", _key(name))
        except sqlite3.OperationalError as error:
            detail = f"cannot keep the images' names in a temporary file: {error}"
            raise UserError(f"{detail}; set TMPDIR to a folder that has room") from error
        self._count += 1

    def add(self, name: str) -> bool:
        """Append a name unless the list has it already. Returns True if it was new."""
        if is_new := name not in self:
            self.append(name)
        return is_new

    def __contains__(self, name: str) -> bool:
        found = self._count and self._database.execute("SELECT 1 FROM names WHERE name = ?", _key(name)).fetchone()
        return bool(found)

    def __iter__(self) -> Iterator[str]:
        for (name,) in self._database.execute("SELECT name FROM names ORDER BY rowid"):
            yield name.decode(errors="surrogatepass")

    def __len__(self) -> int:
        return self._count


def _key(name: str) -> tuple[bytes]:
    """SQLite's text cannot hold the surrogates by which Python keeps a file name that is not UTF-8."""
    return (name.encode(errors="surrogatepass"),)
