"""Reads a data file into rows. CSV cells stay text, so `007` and `NA` are read as they were typed."""

import csv
import io
import json
import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow.parquet as pq

from credit.core.errors import CreditError, require, unknown, wrap_errors

MAX_BYTES = 2**31
MAX_ROWS = 2_000_000
SUFFIXES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")
_DELIMITERS = (",", ";", "\t", "|")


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


def read_rows(file: str | os.PathLike[str], prompt_column: str) -> list[Any]:
    return read_table(file, [prompt_column], option="prompt_column=NAME").rows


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
            row_groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
            size = sum(row_group.total_byte_size for row_group in row_groups)
            require(size <= MAX_BYTES, f"{file} unpacks to over 2 GiB, the limit for a data file. Use a part of it.")
            return DataFile(path, parquet.read().to_pylist())
    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return _csv_table(text, path, prompt_columns, option)
    if suffix == ".json":
        rows = _parse_json(text, path, first_line=1)
        require(isinstance(rows, list), f"{file} must hold a list, with an item for each row.")
        require_few_rows(len(rows), path)
        return DataFile(path, rows)
    return _jsonl_table(text, path)


def require_few_rows(count: int, path: Path) -> None:
    require(count <= MAX_ROWS, f"{path} has more than {MAX_ROWS:,} rows, which is the limit. Use a part of it.")


def read_text(path: Path) -> str:
    with wrap_errors(f"Cannot read {path}", "Save it as UTF-8 text."):
        return path.read_text(encoding="utf-8-sig")


def unused_name(name: str, taken: Container[str]) -> str:
    """A name for a new column: `name`, with trailing underscores if that is taken."""
    while name in taken:
        name += "_"
    return name


def _jsonl_table(text: str, path: Path) -> DataFile:
    # Not splitlines(), which also breaks at separators that JSON allows inside a string.
    lines = {number: line for number, line in enumerate(text.split("\n"), start=1) if line.strip()}
    require_few_rows(len(lines), path)
    rows = [_parse_json(line, path, number) for number, line in lines.items()]
    return DataFile(path, rows, lines=list(lines))


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise CreditError(
            f"{path}, line {line}, is not JSON: {error.msg}. Put one object per line in .jsonl, one list in .json."
        ) from None
    except (RecursionError, ValueError) as error:
        raise CreditError(f"{path}, line {first_line}, is JSON past what can be read: {error}") from None


def _csv_table(text: str, path: Path, prompt_columns: Sequence[str], option: str) -> DataFile:
    csv.field_size_limit(MAX_BYTES - 1)
    delimiter, header = _find_header(text, path, prompt_columns, option)
    names = [name.strip() for name in header]
    repeated = sorted({name for name in names if name and names.count(name) > 1})
    require(not repeated, f"{path} has more than one column called {repeated}. Rename them.")

    # "a, b" in the header shows that such spaces are layout. Otherwise a cell's leading space is part of its text.
    skip_spaces = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    records = _csv_records(text, delimiter, path, skip_spaces=skip_spaces)
    header_line = min(records)
    del records[header_line]

    named_columns = len(names) - names.count("")
    rows = []
    for line, cells in records.items():
        extra_cells = cells[len(names) :]
        require(
            len(cells) >= named_columns and not any(extra_cells),
            f"{path}, line {line}, has {len(cells)} cells under a header of {len(names)}. "
            f"Give it a cell for each column, and put quotes around text that holds {delimiter!r}.",
        )
        rows.append({name: cell for name, cell in zip(names, cells, strict=False) if name})
    return DataFile(path, rows, lines=list(records), delimiter=delimiter)


def _find_header(text: str, path: Path, prompt_columns: Sequence[str], option: str) -> tuple[str, list[str]]:
    """The delimiter under which the first line names a prompt column, and the cells of that line."""
    headers: dict[str, list[str]] = {}
    for delimiter in _DELIMITERS:
        records = _csv_records(text, delimiter, path, header_only=True)
        headers[delimiter] = next(iter(records.values()), [])

    preferred = "\t" if path.suffix.lower() == ".tsv" else ","
    candidates = [preferred, *_DELIMITERS]
    wanted = set(map(_normalise_name, prompt_columns))
    for delimiter in candidates:
        if any(_normalise_name(name) in wanted for name in headers[delimiter]):
            return delimiter, headers[delimiter]

    widest_header = max((headers[delimiter] for delimiter in candidates), key=len)
    names = [name.strip() for name in widest_header]
    raise CreditError(
        f"There is no column {prompt_columns[0]!r} in {path}: its first line has {names}. The first line must be the "
        f"header. Name the column that holds the prompts with {option}."
    )


def _csv_records(
    text: str, delimiter: str, path: Path, *, header_only: bool = False, skip_spaces: bool = False
) -> dict[int, list[str]]:
    """The cells of each record that is not blank, by the line on which it begins."""
    # Strict when reading the whole file, since an unclosed quote would swallow the rows after it.
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=skip_spaces, strict=not header_only)
    records = {}
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                records[line] = cells
            line = reader.line_num + 1
            row_count = len(records) - 1  # without the header
            if (header_only and records) or row_count > MAX_ROWS:
                break
    except csv.Error as error:
        raise CreditError(
            f"{path}, line {line}, is not CSV: {error}. Close each quote, and double those in text."
        ) from None
    require_few_rows(len(records) - 1, path)
    return records


def _normalise_name(name: str) -> str:
    return name.strip().casefold()
