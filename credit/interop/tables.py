"""Reads a data file into rows. CSV cells stay text, so `007` and `NA` arrive as they were typed."""

import csv
import io
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from credit.core.errors import CreditError, require, unknown, wrap_errors

MAX_BYTES, MAX_ROWS = 2**31, 2_000_000
SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


class DataFile(NamedTuple):
    """`lines` has the line on which each row begins, where that means something. `delimiter` is a CSV file's."""

    path: Path
    rows: list[Any]
    lines: Sequence[int] = ()
    delimiter: str | None = None

    def place(self, index: int) -> str:
        return f"{self.path}, line {self.lines[index]}" if self.lines else f"{self.path}, row {index + 1}"


def read_rows(file: str | os.PathLike[str], prompt_column: str) -> list[Any]:
    return read_table(file, [prompt_column], "prompt_column=NAME").rows


def read_table(file: str | os.PathLike[str], prompt_columns: Sequence[str], option: str) -> DataFile:
    """A CSV file's header must have one of `prompt_columns`. `option` is how the user names another."""
    path = Path(file).expanduser()
    require(
        os.path.isfile(path), f"The data file {file} does not exist (looked for {path.absolute()}). Correct the path."
    )
    require(path.stat().st_size <= MAX_BYTES, f"{file} is over 2 GiB, the limit for a data file. Use a part of it.")
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise unknown("kind of data file", suffix, SUFFIXES)
    if suffix == ".parquet":
        with wrap_errors(f"Cannot read {file} as Parquet"):
            parquet = pq.ParquetFile(path)
            require_few_rows(parquet.metadata.num_rows, path)
            groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            size = sum(group.total_byte_size for group in groups)
            require(size <= MAX_BYTES, f"{file} unpacks to over 2 GiB, the limit for a data file. Use a part of it.")
            return DataFile(path, parquet.read().to_pylist())
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return _csv_table(text, path, prompt_columns, option)
    if suffix == ".json":
        rows = _json(text, path, 1)
        require(isinstance(rows, list), f"{file} must hold a list, with an item for each row.")
        require_few_rows(len(rows), path)
        return DataFile(path, rows)
    # Not splitlines(), which also breaks at separators that JSON allows inside a string.
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    require_few_rows(len(lines), path)
    return DataFile(path, [_json(line, path, number) for number, line in lines.items()], list(lines))


def require_few_rows(count: int, path: Path) -> None:
    require(count <= MAX_ROWS, f"{path} has more than {MAX_ROWS:,} rows, which is the limit. Use a part of it.")


def read_text(path: Path) -> str:
    with wrap_errors(f"Cannot read {path}", "Save it as UTF-8 text."):
        return path.read_text(encoding="utf-8-sig")


def _json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise CreditError(
            f"{path}, line {line}, is not JSON: {error.msg}. Put one object a line in .jsonl, one list in .json."
        ) from None
    except (RecursionError, ValueError) as error:
        raise CreditError(f"{path}, line {first_line}, is JSON past what can be read: {error}") from None


def _csv_table(text: str, path: Path, prompt_columns: Sequence[str], option: str) -> DataFile:
    csv.field_size_limit(MAX_BYTES - 1)
    # The delimiter is the one under which the header names the prompts.
    headers = {mark: next(iter(_records(text, mark, path, limit=1)), (0, []))[1] for mark in ",;\t|"}
    fitting = [mark for mark, header in headers.items() if {*map(_folded, prompt_columns)} & {*map(_folded, header)}]
    default = "\t" if path.suffix.lower() == ".tsv" else ","
    widest = max([default, *headers], key=lambda mark: len(headers[mark]))  # only for the message
    delimiter = default if default in fitting else next(iter(fitting), widest)
    names = [name.strip() for name in headers[delimiter]]
    require(
        fitting,
        f"There is no column {prompt_columns[0]!r} in {path}: its first line has {names}. The first line must be the "
        f"header. Name the column that holds the prompts with {option}.",
    )
    repeated = sorted({name for name in names if name and names.count(name) > 1})
    require(not repeated, f"{path} has more than one column called {repeated}. Rename them.")
    # "a, b" in the header shows that such spaces are layout. Otherwise a cell's leading space is part of its text.
    spaced = len(names) > 1 and all(name.startswith(" ") for name in headers[delimiter][1:])
    rows, records = [], _records(text, delimiter, path, spaced=spaced)[1:]
    for line, cells in records:
        require(
            len(cells) >= len(names) - names.count("") and not any(cells[len(names) :]),
            f"{path}, line {line}, has {len(cells)} cells under a header of {len(names)}. "
            f"Give it a cell for each column, and put quotes around text that holds {delimiter!r}.",
        )
        rows.append({name: cell for name, cell in zip(names, cells, strict=False) if name})
    return DataFile(path, rows, [line for line, _ in records], delimiter)


def _records(
    text: str, delimiter: str, path: Path, *, limit: int | None = None, spaced: bool = False
) -> list[tuple[int, list[str]]]:
    """The records that are not blank, each with its line. Strict when reading all: an open quote would eat rows."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=spaced, strict=limit is None)
    records: list[tuple[int, list[str]]] = []
    line = 1
    try:
        for cells in reader:
            records += [(line, cells)] if any(cell.strip() for cell in cells) else []
            line = reader.line_num + 1
            if len(records) in (limit, MAX_ROWS + 2):
                require_few_rows(len(records) - 1, path)
                break
    except csv.Error as error:
        raise CreditError(
            f"{path}, line {line}, is not CSV: {error}. Close each quote, and double those in text."
        ) from None
    return records


def _folded(name: str) -> str:
    return name.strip().casefold()
