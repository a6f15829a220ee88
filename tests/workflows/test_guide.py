import csv
import re
import shlex
import shutil

from support import ROOT

from vtssl.data.sources.splits import Splits
from vtssl.settings.sections import Data


def test_the_guide_leads_from_a_spreadsheet_to_a_search_and_an_export(scenes, aligned, tmp_path, command):
    guide = (ROOT / "docs/your-data.md").read_text().replace("adapt --", f"adapt --init {aligned('siglip')} --")
    sample, *commands = re.findall(r"```\w+\n(.*?)```", guide, re.DOTALL)
    shutil.copytree(scenes / "train2017", tmp_path / "photos/scenes")
    records = Splits(Data(root=str(scenes)), labels=True).train
    with (tmp_path / "photos/captions.csv").open("w", newline="") as file:
        rows = [(f"scenes/{image.name}", text, labels[0]) for image, texts, labels in records for text in set(texts)]
        csv.writer(file).writerows([sample.splitlines()[0].split(","), *rows])
    printed = {}
    for line in commands:
        _, name, *flags = shlex.split(line)
        # So that the default tokenizer is not downloaded.
        done = command(name, *flags, *(["--text.name", aligned("siglip")] if name == "check-data" else []))
        assert done.code == 0, done.out + done.err
        printed[name] = done.out
    assert [(tmp_path / line.split()[-1]).is_file() for line in printed["search"].splitlines()] == [True] * 5
    written = ("runs/photos/report.html", "found.html", "my-siglip/model.safetensors")
    assert all((tmp_path / name).exists() for name in written)
