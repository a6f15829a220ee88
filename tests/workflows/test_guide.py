import csv
import re
import shlex
import shutil

from support import ROOT, settings_file, tiny

from vtssl.data.sources.splits import Splits
from vtssl.settings.sections import Data


def test_the_guide_leads_from_a_spreadsheet_to_a_search(scenes, tmp_path, command, capsys):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/your-data.md").read_text(), re.DOTALL)
    (_, sample), *commands, (_, search) = blocks
    shutil.copytree(scenes / "train2017", tmp_path / "photos/scenes")
    records = Splits(Data(root=str(scenes)), labels=True).train
    with (tmp_path / "photos/captions.csv").open("w", newline="") as file:
        rows = [(f"scenes/{image.name}", text, labels[0]) for image, texts, labels in records for text in set(texts)]
        csv.writer(file).writerows([sample.splitlines()[0].split(","), *rows])
    # Small towers go under the guide's own flags, so that nothing is downloaded.
    small = ["--config", settings_file(tiny(None, "unused", {"train.steps": None}), tmp_path / "small.yaml")]
    for _, line in commands:
        _, name, *flags = shlex.split(line)
        done = command(name, *(small if name in ("check-data", "pretrain") else []), *flags)
        assert done.code == 0, done.out + done.err
    exec(search, {})
    found = [line.split()[1] for line in capsys.readouterr().out.splitlines()]
    assert [(tmp_path / path).is_file() for path in set(found)] == [True] * 5
    assert (tmp_path / "runs/photos/report.html").exists()
