"""Reads a data file, or a folder of shards, into rows. docs/formats.md lists the kinds."""

import io
import json
import logging
import os
import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from credit.core.errors import CreditError, require, unknown, wrap_errors
from credit.interop.data_file import MAX_BYTES, DataFile, require_few_bytes, require_few_rows
from credit.interop.spreadsheets import PromptColumns, csv_table, header_of, xlsx_table
from credit.text.encoding import TEMPLATE_COLUMNS
from credit.text.messages import is_chat
from credit.text.prompts import CONVERSATION_COLUMN

_TEXT_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".txt")
SUFFIXES = (*_TEXT_SUFFIXES, ".parquet", ".xlsx")
_COMPRESSED_SUFFIXES = (".gz", ".bz2", ".zst")
_SPLITS = {"train", "test", "validation", "val", "dev", "eval"}
logger = logging.getLogger("credit")


def read_rows(source: str | os.PathLike[str], prompt_column: str) -> list[Any]:
    """Of a file, or of a folder's shards. DPO's rows may have `chosen` in place of a prompt."""
    path = Path(source).expanduser()
    rows: list[Any] = []
    for file in shards_in(path) if os.path.isdir(path) else [source]:
        rows += read_table(file, [prompt_column, CONVERSATION_COLUMN, "chosen"], option="prompt_column=NAME").rows
        require_few_rows(len(rows), path)
    return rows


def read_table(file: str | os.PathLike[str], prompt_columns: Sequence[str], option: str) -> DataFile:
    """A header must have one of `prompt_columns`. `option` is how the user names another."""
    path = Path(file).expanduser()
    require(
        os.path.isfile(path), f"The data file {file} does not exist (looked for {path.absolute()}). Correct the path."
    )
    require_few_bytes(path.stat().st_size, path)
    suffix = _table_suffix(path)
    if suffix not in SUFFIXES:
        raise unknown("kind of data file", suffix, SUFFIXES)
    columns = PromptColumns(prompt_columns, option)
    if suffix == ".parquet":
        return _parquet_table(path)
    if suffix == ".xlsx":
        return xlsx_table(path, columns)

    text = read_text(path)
    if suffix in (".csv", ".tsv"):
        return csv_table(text, path, columns, preferred_delimiter="," if suffix == ".csv" else "\t")
    if suffix == ".txt":
        return _txt_table(text, path, columns)
    return _json_table(text, path) if suffix == ".json" else _jsonl_table(text, path)


def shards_in(folder: Path) -> list[Path]:
    """The data files in a folder, in the order of their numbers. If some are numbered, the others are no shards."""
    files = [file for file in folder.iterdir() if file.is_file() and has_table_suffix(file.name)]
    files = [file for file in files if not file.name.startswith((".", "~$", "README"))]
    require(files, f"The folder {folder} holds no data files ({', '.join(SUFFIXES)}). Name a file, or its own folder.")
    shards = [file for file in files if re.search(r"\d", file.name.partition(".")[0])] or files
    suffixes = sorted({_table_suffix(file) for file in shards})
    require(len(suffixes) == 1, f"The folder {folder} holds files of the kinds {suffixes}. Name those that you want.")
    splits = sorted({word for file in files for word in re.findall("[a-z]+", file.name.lower())} & _SPLITS)
    require(len(splits) <= 1, f"The folder {folder} holds the splits {splits}. Name the files of one.")
    left_out = sorted(file.name for file in files if file not in shards)
    if left_out:
        logger.warning("Reading the numbered files in %s, and not %s.", folder, ", ".join(left_out))
    return sorted(shards, key=lambda file: ([int(number) for number in re.findall(r"\d+", file.name)], file.name))


def has_table_suffix(name: str) -> bool:
    return _table_suffix(Path(name)) in SUFFIXES


def read_text(path: Path) -> str:
    """UTF-8, or UTF-16 as Windows writes it; perhaps compressed. Line endings stay as they are."""
    with wrap_errors(f"Cannot read {path}", "Save it as UTF-8 text."):
        with pa.input_stream(path, compression="detect") as stream:
            data = stream.read(MAX_BYTES + 1) if _is_compressed(path) else stream.read()
        require_few_bytes(len(data), path)
        return data.decode(json.detect_encoding(data))


def unused_name(name: str, taken: Container[str]) -> str:
    """A name for a new column: `name`, with trailing underscores if that is taken."""
    while name in taken:
        name += "_"
    return name


def _is_compressed(path: Path) -> bool:
    return path.suffix in _COMPRESSED_SUFFIXES


def _table_suffix(path: Path) -> str:
    inner_suffix = Path(path.stem).suffix.lower()
    return inner_suffix if _is_compressed(path) and inner_suffix in _TEXT_SUFFIXES else path.suffix.lower()


def _parquet_table(path: Path) -> DataFile:
    with wrap_errors(f"Cannot read {path} as Parquet"):
        parquet = pq.ParquetFile(path)
        require_few_rows(parquet.metadata.num_rows, path)
        row_groups = map(parquet.metadata.row_group, range(parquet.num_row_groups))
        require_few_bytes(sum(row_group.total_byte_size for row_group in row_groups), path)
        rows = parquet.read().to_pylist()
    return DataFile(path, without_parquet_nulls(rows))


def without_parquet_nulls(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Parquet gives every dict in a column the keys of all the others, which a chat template would write out."""
    for row in rows:
        for name, cell in row.items():
            if name in TEMPLATE_COLUMNS or is_chat(cell):
                row[name] = _without_null_keys(cell)
    return rows


def _without_null_keys(cell: Any) -> Any:
    if isinstance(cell, list):
        return [_without_null_keys(item) for item in cell]
    if isinstance(cell, dict):
        return {key: _without_null_keys(item) for key, item in cell.items() if item is not None or key == "content"}
    return cell


def _txt_table(text: str, path: Path, prompt_columns: PromptColumns) -> DataFile:
    """A prompt on each line; or, under a header, what Excel saves as text."""
    if prompt_columns.any_in(header_of(text, "\t")):
        return csv_table(text, path, prompt_columns, preferred_delimiter="\t")
    lines = _lines(text, path)
    numbers = list(lines)
    blank_lines_between = numbers[-1] - numbers[0] + 1 - len(numbers) if numbers else 0
    if 0 < blank_lines_between < len(numbers) - 1:
        logger.warning("Each line of %s is one prompt. If its paragraphs are the prompts, save them as .jsonl.", path)
    return DataFile(path, list(lines.values()), lines=numbers)


def _json_table(text: str, path: Path) -> DataFile:
    """One list; or JSON Lines under this name, as the datasets library writes them."""
    lines = _lines(text, path) if text.lstrip().startswith("{") else {}
    if len(lines) > 1 and all(line.rstrip().endswith("}") for line in lines.values()):
        return _jsonl_table(text, path)
    rows = _parse_json(text, path, first_line=1)
    require(isinstance(rows, list), f"{path} must hold a list, with an item for each row.")
    require_few_rows(len(rows), path)
    return DataFile(path, rows)


def _jsonl_table(text: str, path: Path) -> DataFile:
    lines = _lines(text, path)
    rows = [_parse_json(line, path, number) for number, line in lines.items()]
    return DataFile(path, rows, lines=list(lines))


def _lines(text: str, path: Path) -> dict[int, str]:
    """Those that are not blank, by number. `splitlines` would also break at separators that a JSON string may hold."""
    numbered = enumerate(io.StringIO(text, newline=None), start=1)
    lines = {number: line.removesuffix("\n") for number, line in numbered if line.strip()}
    require_few_rows(len(lines), path)
    return lines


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
