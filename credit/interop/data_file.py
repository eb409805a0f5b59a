"""`DataFile`: the rows of a table, and where each came from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from credit.core.errors import CreditError, require

MAX_BYTES = 2**31
MAX_ROWS = 2_000_000


class DataFile(NamedTuple):
    """`lines` has the line on which each row begins, where that means something. `delimiter` is a CSV file's."""

    path: Path
    rows: list[Any]
    lines: Sequence[int] = ()
    delimiter: str | None = None

    def location(self, index: int) -> str:
        """Where a row is, for an error message."""
        if self.lines:
            return f"{self.path}, line {self.lines[index]}"
        return f"{self.path}, row {index + 1}"

    def column(self, name: str) -> list[Any]:
        try:
            return [row[name] for row in self.rows]
        except KeyError:
            index = next(index for index, row in enumerate(self.rows) if name not in row)
            names = list(self.rows[index])
            raise CreditError(f"{self.location(index)} has no {name!r}, only {names}. Add it.") from None


def require_few_rows(count: int, path: Path) -> None:
    require(count <= MAX_ROWS, f"{path} has more than {MAX_ROWS:,} rows, which is the limit. Use a part of it.")


def require_few_bytes(count: int, path: Path) -> None:
    require(count <= MAX_BYTES, f"{path} holds over 2 GiB, the limit for a data file. Use a part of it.")
