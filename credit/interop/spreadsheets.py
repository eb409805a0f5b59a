"""Tables with a header: CSV, TSV and Excel's. Cells stay text, so `007` and `NA` are read as they were typed."""

import csv
import io
import re
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, NamedTuple

from credit.core.errors import CreditError, require, wrap_errors
from credit.interop.data_file import MAX_BYTES, DataFile, require_few_bytes, require_few_rows

_DELIMITERS = (",", ";", "\t", "|")
_SEP_LINE = re.compile(r'"?sep=(?P<delimiter>[^\r\n])"?(?=[\r\n])', re.IGNORECASE)  # Excel's way to name the delimiter

Records = dict[int, list[str]]  # the cells of each record that is not blank, by the line on which it begins


class PromptColumns(NamedTuple):
    """A header must have one of `names`. `option` is how the user names another."""

    names: Sequence[str]
    option: str

    def any_in(self, header: Iterable[str]) -> bool:
        wanted = {name.strip().casefold() for name in self.names}
        return any(name.strip().casefold() in wanted for name in header)

    def missing_from(self, header: Sequence[str], path: Path) -> CreditError:
        names = [name.strip() for name in header]
        return CreditError(
            f"There is no column {self.names[0]!r} in {path}: its first line has {names}. The first line must be the "
            f"header. Name the column that holds the prompts with {self.option}."
        )


def csv_table(text: str, path: Path, prompt_columns: PromptColumns, preferred_delimiter: str) -> DataFile:
    """The delimiter is the one under which the first line names a prompt column."""
    csv.field_size_limit(MAX_BYTES - 1)
    delimiters = [preferred_delimiter, *_DELIMITERS]
    sep_line = _SEP_LINE.match(text)
    if sep_line:
        delimiters.insert(0, sep_line["delimiter"])
        text = text[sep_line.end() :]
    headers = {delimiter: header_of(text, delimiter) for delimiter in delimiters}
    delimiter = next((delimiter for delimiter in headers if prompt_columns.any_in(headers[delimiter])), None)
    if delimiter is None:
        raise prompt_columns.missing_from(max(headers.values(), key=len), path)

    header = headers[delimiter]
    # "a, b" in the header shows that such spaces are layout. Otherwise a cell's leading space is part of its text.
    skip_spaces = len(header) > 1 and all(name.startswith(" ") for name in header[1:])
    read = _tsv_records if delimiter == "\t" else _csv_records
    return _with_header(read(text, path, delimiter=delimiter, skipinitialspace=skip_spaces), path, delimiter)


def xlsx_table(path: Path, prompt_columns: PromptColumns) -> DataFile:
    """The sheet whose first row names a prompt column. A formula gives the value that was saved with it."""
    import openpyxl

    with wrap_errors(f"Cannot read {path} as an Excel workbook", "Save it again as .xlsx, or as CSV."):
        with zipfile.ZipFile(path) as archive:
            require_few_bytes(sum(member.file_size for member in archive.infolist()), path)
        with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
            sheets = {sheet.title: _sheet_records(sheet, path) for sheet in workbook.worksheets}
    headers = {title: next(iter(records.values()), []) for title, records in sheets.items()}
    titles = [title for title, header in headers.items() if prompt_columns.any_in(header)]
    if not titles:
        raise prompt_columns.missing_from(next(iter(headers.values()), []), path)
    require(len(titles) == 1, f"In {path}, the sheets {titles} each have prompts. Save the one that you want alone.")
    return _with_header(sheets[titles[0]], path, delimiter=None)


def header_of(text: str, delimiter: str) -> list[str]:
    """The cells of the first line that is not blank."""
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
        return next((cells for cells in reader if not _is_blank(cells)), [])
    return []


def _with_header(records: Records, path: Path, delimiter: str | None) -> DataFile:
    names = [name.strip() for name in records.pop(min(records))]
    repeated = sorted({name for name in names if name and names.count(name) > 1})
    require(not repeated, f"{path} has more than one column called {repeated}. Rename them.")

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


def _csv_records(text: str, path: Path, **dialect: Any) -> Records:
    # Strict, since an unclosed quote would swallow the rows after it.
    reader = csv.reader(io.StringIO(text, newline=""), strict=True, **dialect)
    records: Records = {}
    line = 1
    try:
        for cells in reader:
            if not _is_blank(cells):
                require_few_rows(len(records), path)  # the header is among them
                records[line] = cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise CreditError(
            f"{path}, line {line}, is not CSV: {error}. Close each quote, and double those in text."
        ) from None
    return records


def _tsv_records(text: str, path: Path, **dialect: Any) -> Records:
    """Many programs write TSV with no quoting. If every line is a whole row, a quote cannot join several."""
    unquoted = _csv_records(text, path, quoting=csv.QUOTE_NONE, **dialect)
    widths = {len(cells) for cells in unquoted.values()}
    if len(widths) > 1 or widths == {1}:
        return _csv_records(text, path, **dialect)
    with suppress(CreditError):
        quoted = _csv_records(text, path, **dialect)
        if quoted.keys() == unquoted.keys() and {len(cells) for cells in quoted.values()} == widths:
            return quoted
    return unquoted


def _sheet_records(sheet: Any, path: Path) -> Records:
    sheet.reset_dimensions()  # some programs record a size that would leave rows out
    records: Records = {}
    for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells = ["" if value is None else str(value) for value in values]
        if not _is_blank(cells):
            require_few_rows(len(records), path)
            records[line] = cells
    width = max(map(len, records.values()), default=0)
    return {line: cells + [""] * (width - len(cells)) for line, cells in records.items()}


def _is_blank(cells: Sequence[str]) -> bool:
    return not any(cell.strip() for cell in cells)
