import gzip
import json

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from credit import CreditError
from credit.interop.tables import read_rows
from credit.text.prompts import as_examples

ROWS = [{"prompt": 'a, "b"; é\u2028\nc', "answer": "007"}, {"prompt": "NA", "answer": "NA"}]
QUOTED = '"a, ""b""; é\u2028\nc"'
JSONL = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)


def examples(path):
    return [{key: row[key] for key in ("prompt", "answer")} for row in as_examples(read_rows(path, "prompt"))]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("clean.csv", f"prompt,answer\n{QUOTED},007\nNA,NA\n"),
        ("excel.CSV", f"\ufeffPrompt; answer ;\r\n{QUOTED};007;\r\n;;\r\n\r\nNA;NA;"),
        ("sep.csv", f"sep=;\r\nprompt;answer\r\n{QUOTED};007\r\nNA;NA"),
        ("sep_of_its_own.csv", f"sep=^\nprompt^answer\n{QUOTED}^007\nNA^NA"),
        ("excel.txt", f"prompt\tanswer\r\n{QUOTED}\t007\r\nNA\tNA"),
        ("lines.ndjson", JSONL),
        ("lines.json", JSONL),
        ("spaced.csv", f"answer, prompt\n007, {QUOTED}\nNA, NA\n"),
        ("tabs.tsv", f"\nanswer\tprompt\n007\t{QUOTED}\nNA\tNA"),
        ("clean.jsonl", JSONL),
        ("windows.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n") + "\r\n"),
        ("list.json", json.dumps(ROWS, indent=2)),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
@pytest.mark.parametrize("compressed", [False, True])
def test_files_as_people_save_them(tmp_path, name, text, encoding, compressed):
    data = text.encode() if encoding == "utf-8" else text.removeprefix("\ufeff").encode(encoding)
    path = tmp_path / (f"{name}.gz" if compressed else name)
    path.write_bytes(gzip.compress(data) if compressed else data)
    assert examples(path) == ROWS


def test_a_text_file_has_a_prompt_on_each_line(tmp_path):
    (tmp_path / "a.txt").write_bytes(b'"Hi", he said\r\n a;b \r\n\r\n')
    assert read_rows(tmp_path / "a.txt", "prompt") == ['"Hi", he said', " a;b "]


def test_a_workbook_is_read_from_the_sheet_that_has_prompts(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    sheet = workbook.create_sheet("data")
    for row in (["prompt", "answer"], *(row.values() for row in ROWS), [], ["sum", 12]):
        sheet.append(list(row))
    workbook.save(tmp_path / "a.xlsx")
    assert examples(tmp_path / "a.xlsx") == [*ROWS, {"prompt": "sum", "answer": "12"}]
    workbook.copy_worksheet(sheet)
    workbook.save(tmp_path / "a.xlsx")
    with pytest.raises(CreditError, match="each have prompts"):
        examples(tmp_path / "a.xlsx")


def test_a_folder_of_shards_is_read_in_order_and_never_mixes_splits(tmp_path):
    for number in (10, 2):
        (tmp_path / f"train-{number}.jsonl").write_text(json.dumps({"prompt": str(number)}))
    (tmp_path / "dataset_info.json").write_text("{}")
    assert read_rows(tmp_path, "prompt") == [{"prompt": "2"}, {"prompt": "10"}]
    (tmp_path / "test-0.jsonl").write_text("{}")
    with pytest.raises(CreditError, match=r"splits \['test', 'train'\]"):
        read_rows(tmp_path, "prompt")


def test_line_endings_inside_a_cell_are_kept(tmp_path):
    (tmp_path / "a.csv").write_bytes(b'prompt\r\n"a\r\nb\nc"\r\n')
    assert read_rows(tmp_path / "a.csv", "prompt") == [{"prompt": "a\r\nb\nc"}]


@pytest.mark.parametrize("prompts", [['"Hello', "b", 'c"'], ['"Hi" she said', "b"]])
def test_stray_quotes_in_an_unquoted_tsv_are_text(tmp_path, prompts):
    (tmp_path / "a.tsv").write_text("prompt\tanswer\n" + "".join(f"{prompt}\t1\n" for prompt in prompts))
    assert [row["prompt"] for row in read_rows(tmp_path / "a.tsv", "prompt")] == prompts


def test_parquet_datasets_and_dataframes(tmp_path):
    from datasets import Dataset

    pq.write_table(pa.Table.from_pylist(ROWS), tmp_path / "a.parquet")
    assert examples(tmp_path / "a.parquet") == ROWS
    assert as_examples(Dataset.from_list(ROWS)) == as_examples(Dataset.from_list(ROWS).to_pandas()) == ROWS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"question,answer\nx,1\n", r"no column 'prompt'.*\['question', 'answer'\].*prompt_column="),
        ("a.csv", b"My prompts\nprompt,answer\nx,1\n", "first line must be the header"),
        ("a.csv", b"prompt\nx\nOnce, upon\n", "line 3, has 2 cells"),
        ("a.csv", b"prompt,answer\nx\n", "line 2, has 1 cells"),
        ("a.csv", b'prompt,answer\n"x,1\ny,2\n', "line 2, is not CSV"),
        ("a.csv", b"prompt,prompt\nx,y\n", "more than one column"),
        ("a.csv", b"prompt,answer\n,1\n", "Prompt 1"),
        ("a.csv", b"prompt\n", "no prompts"),
        ("a.csv", "prompt\ncafé".encode("cp1252"), "UTF-8"),
        ("a.jsonl", b'{"prompt": "x"}\n\n{"prompt": \n', "line 3, is not JSON"),
        ("a.jsonl", b'{"prompt": "x"}\n{"text": "y"}\n', "Prompt 2 .* is None"),
        ("a.json", b'{"prompt": "x"}', "must hold a list"),
        ("a.parquet", b"prompt", "as Parquet"),
        ("a.xlsx", b"", "as an Excel workbook"),
        ("a.jsonl.gz", b"{}", "Cannot read"),
        ("a.docx", b"", "Unknown kind of data file"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CreditError, match=message):
        examples(tmp_path / name)
