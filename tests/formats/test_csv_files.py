import pandas as pd
import pytest

from vtssl.formats.csv_files import write_csv


def test_text_stays_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\tx", "\rx", "  =1"]
    rows = [{"=a": text, "n": -1.5} for text in [*formulas, 'é, "b"\nc', ["=x", "y"], "\udcff"]] + [{"n": 2}]
    write_csv(file := tmp_path / "new" / "rows.csv", iter(rows), ["=a", "n"])
    assert file.read_bytes().startswith(b"\xef\xbb\xbf'=a,n\r\n")
    read = pd.read_csv(file, keep_default_na=False)
    assert list(read["'=a"]) == [*(f"'{text}" for text in formulas), 'é, "b"\nc', "'=x; y", "\\udcff", ""]
    assert list(read["n"]) == [-1.5] * 10 + [2]


def test_a_failure_leaves_the_earlier_file(tmp_path):
    write_csv(file := tmp_path / "rows.csv", [{"a": 1}], ["a"])
    with pytest.raises(ZeroDivisionError):
        write_csv(file, ({"a": 1 / n} for n in (1, 0)), ["a"])
    assert [path.read_text("utf-8-sig") for path in tmp_path.iterdir()] == ["a\n1\n"]
