"""Reads a file of prompts into rows. CSV cells stay text, so `007` and `NA` arrive as they were typed."""

import csv
import io
import json
import os
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq

from credit.core.errors import CreditError, blamed_on, require, unknown

MAX_BYTES = 2**31


def read_rows(file: str | os.PathLike[str], prompt_column: str) -> list[Any]:
    path = Path(file).expanduser()
    require(path.is_file(), f"The data file {file} does not exist (looked for {path.resolve()}). Correct the path.")
    require(path.stat().st_size <= MAX_BYTES, f"{file} is over 2 GiB, the limit for prompts. Train on a part of it.")
    suffix, suffixes = path.suffix.lower(), (".jsonl", ".json", ".csv", ".tsv", ".parquet")
    if suffix not in suffixes:
        raise unknown("kind of data file", suffix, suffixes)
    if suffix == ".parquet":
        with blamed_on(f"Cannot read {file} as Parquet"):
            return pq.ParquetFile(path).read().to_pylist()
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return _csv_rows(text, path, prompt_column)
    if suffix == ".json":
        rows = _json(text, path, 1)
        require(isinstance(rows, list), f"{file} must hold a list of prompts or of objects.")
        return rows
    # Not splitlines(), which also breaks at separators that JSON allows inside a string.
    return [_json(line, path, number) for number, line in enumerate(text.split("\n"), 1) if line.strip()]


def read_text(path: Path) -> str:
    with blamed_on(f"Cannot read {path}", "Save it as UTF-8 text."):
        return path.read_text(encoding="utf-8-sig")


def _json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise CreditError(
            f"{path}, line {line}, is not JSON: {error.msg}. Put one object a line in .jsonl, one list in .json."
        ) from None


def _csv_rows(text: str, path: Path, prompt_column: str) -> list[dict[str, str]]:
    csv.field_size_limit(MAX_BYTES - 1)
    # The delimiter is the one under which the header names the prompts.
    headers = {mark: next(iter(_records(text, mark, path, limit=1)), (0, []))[1] for mark in ",;\t|"}
    fitting = [mark for mark, header in headers.items() if prompt_column.casefold() in map(_folded, header)]
    default = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiter = default if default in fitting or not fitting else fitting[0]
    names = [name.strip() for name in headers[delimiter]]
    require(
        fitting,
        f"There is no column {prompt_column!r} in {path}: its first line has {names}. The first line must be the "
        "header. Name the column that holds the prompts with prompt_column=NAME.",
    )
    repeated = sorted({name for name in names if name and names.count(name) > 1})
    require(not repeated, f"{path} has more than one column called {repeated}. Rename them.")
    # "a, b" in the header shows that such spaces are layout. Otherwise a cell's leading space is part of its text.
    spaced = len(names) > 1 and all(name.startswith(" ") for name in headers[delimiter][1:])
    rows = []
    for line, cells in _records(text, delimiter, path, spaced=spaced)[1:]:
        require(
            len(cells) >= len(names) - names.count("") and not any(cells[len(names) :]),
            f"{path}, line {line}, has {len(cells)} cells under a header of {len(names)}. "
            f"Give it a cell for each column, and put quotes around text that holds {delimiter!r}.",
        )
        rows.append({name: cell for name, cell in zip(names, cells, strict=False) if name})
    return rows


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
            if len(records) == limit:
                break
    except csv.Error as error:
        raise CreditError(
            f"{path}, line {line}, is not CSV: {error}. Close each quote, and double those in text."
        ) from None
    return records


def _folded(name: str) -> str:
    return name.strip().casefold()
