"""A source with too many rows is refused before they are read. The first row of each would give another error."""

import json

import pyarrow.parquet
import pytest
from manifests import splits

from vtssl.data.sources import listing
from vtssl.data.sources.splits import Splits
from vtssl.errors import InputError
from vtssl.settings.sections import Data

TOO_MANY = 20_000_002


def refused():
    return pytest.raises(InputError, match=r"more than 20,000,000 (rows|lines)")


@pytest.mark.parametrize(("name", "top"), [("m.csv", "image\na,b"), ("m.jsonl", "{"), ("m.token", "a.jpg#0\tx\ny")])
def test_lines_are_counted(name, top, tmp_path):
    (tmp_path / name).write_text(top + "\n" * TOO_MANY)
    with refused():
        _ = splits(tmp_path / name).train


def test_parquet_files_are_counted_together(tmp_path):
    for name in ("a", "b"):
        pyarrow.parquet.write_table(pyarrow.table({"x": pyarrow.nulls(TOO_MANY // 2)}), tmp_path / f"{name}.parquet")
    with refused():
        _ = splits(tmp_path).train


def test_a_data_set_and_packed_shards_say_their_size(tmp_path):
    with refused():
        _ = Splits(Data(), datasets={"dataset": range(TOO_MANY)}).train
    shards = [{"file": f"{n}.tar", "bytes": 1, "captioned": 0, "images": TOO_MANY // 2} for n in range(2)]
    about = {"format_version": 1, "classes": [], "multi_label": False, "splits": {"train": shards}}
    (tmp_path / "shards.json").write_text(json.dumps(about))
    with refused():
        _ = splits(tmp_path).train


def test_any_other_source_is_counted_as_it_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr(listing, "MAX_ROWS", 2)
    for n in range(2):
        (tmp_path / f"{n}.png").touch()
    assert len(splits(tmp_path).train) == 2
    (tmp_path / "2.png").touch()
    with pytest.raises(InputError, match="more than 2 rows"):
        _ = splits(tmp_path).train
