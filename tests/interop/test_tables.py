import json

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
        ("excel.CSV", f"\ufeffPrompt; answer ;\n{QUOTED};007;\n;;\n\nNA;NA;".replace("\n", "\r\n")),
        ("spaced.csv", f"answer, prompt\n007, {QUOTED}\nNA, NA\n"),
        ("tabs.tsv", f"\nanswer\tprompt\n007\t{QUOTED}\nNA\tNA"),
        ("clean.jsonl", JSONL),
        ("windows.jsonl", "\ufeff" + JSONL.replace("\n", "\r\n\r\n") + "\r\n"),
        ("list.json", json.dumps(ROWS, indent=2)),
    ],
)
def test_files_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert examples(tmp_path / name) == ROWS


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
        ("a.xlsx", b"", "Unknown kind of data file"),
    ],
)
def test_bad_files(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(CreditError, match=message):
        examples(tmp_path / name)
