import pandas as pd
import pytest

from credit import CreditError
from credit.audits.results import read_rows
from tests.helpers import ROOT


def test_a_users_own_column_stays_text_and_a_damaged_number_is_named(tmp_path):
    frame = pd.read_csv(ROOT / "tests/stored/audit-v1.csv")
    frame.assign(remark="007").to_csv(tmp_path / "rows.csv", index=False, sep=";")
    assert read_rows(tmp_path / "rows.csv")[0]["remark"] == "007"
    frame.assign(auroc="0,5").to_csv(tmp_path / "rows.csv", index=False)
    with pytest.raises(CreditError, match="line 2: auroc is not a plain number"):
        read_rows(tmp_path / "rows.csv")
