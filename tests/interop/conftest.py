import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from credit import Rollouts
from tests.interop.helpers import lines
from tests.scorers import trained_tokenizer


@pytest.fixture
def load(tmp_path):
    def load(name, content, tokenizer=None, **options):
        path = tmp_path / name
        if name.endswith(".parquet"):
            pq.write_table(pa.Table.from_pylist(content), path)
        else:
            path.write_bytes((content if isinstance(content, str) else lines(content)).encode())
        return Rollouts.load(path, tokenizer or trained_tokenizer("bytes"), **options)

    return load
