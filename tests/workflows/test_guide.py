import csv
import json
import re
import shlex
import shutil

import pytest
from photos import label, photo
from support import ROOT, python

from vtssl.data.sources.splits import Splits
from vtssl.settings.sections import Data


def blocks_of(page):
    return re.findall(r"```\w+\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


@pytest.fixture
def follow(scenes, aligned, tmp_path, command):
    """Runs a page's commands beside a spreadsheet like the guide's, and gives what each printed."""
    header = blocks_of("docs/your-data.md")[0].splitlines()[0].split(",")
    shutil.copytree(scenes / "train2017", tmp_path / "photos/scenes")
    records = Splits(Data(root=str(scenes)), labels=True).train
    with (tmp_path / "photos/captions.csv").open("w", newline="") as file:
        rows = [(f"scenes/{image.name}", text, labels[0]) for image, texts, labels in records for text in set(texts)]
        csv.writer(file).writerows([header, *rows])

    def run(lines):
        printed = {}
        for line in lines:
            # A tiny SigLIP, so that the preset's is not downloaded.
            _, name, *flags = shlex.split(
                line.replace("adapt --", f"adapt --init {aligned('siglip')} --"), comments=True
            )
            done = command(name, *flags)
            assert done.code == 0, done.out + done.err
            printed[name] = done.out
        return printed

    return run


def test_the_guide_leads_from_a_spreadsheet_to_a_search_and_an_export(follow, tmp_path):
    printed = follow(blocks_of("docs/your-data.md")[1:])
    assert "captions will be cut" in printed["check-data"]
    assert [(tmp_path / line.split()[-1]).is_file() for line in printed["search"].splitlines()] == [True] * 5
    written = ("runs/photos/report.html", "found.html", "my-siglip/model.safetensors")
    assert all((tmp_path / name).exists() for name in written)


def test_the_catalogue_leads_from_an_export_to_a_search(aligned, command, tmp_path):
    example, _, settings, *steps = blocks_of("docs/catalogue.md")
    (downloads := tmp_path / "photos/cdn.example/files").mkdir(parents=True)
    lines = example.splitlines()[:1]
    for n in range(60):
        photo(n).save(downloads / f"{n}.png?v=1", "PNG")  # As wget names it.
        own = ",,," if n % 2 else f'sticker {n},{label(n)},"a, b",'
        lines.append(f"p{n // 2},{own}https://cdn.example/files/{n}.png?v=1")
    (tmp_path / "products_export.csv").write_text("\n".join(lines))
    (tmp_path / "shop.yaml").write_text(f"{settings}init: {aligned('siglip')}\n")
    for line in "".join(steps).replace("google/siglip-base-patch16-224", str(aligned("siglip"))).splitlines():
        done = command(*shlex.split(line)[1:])
        assert done.code == 0, done.out + done.err
    assert [hit["fields"]["Handle"][0] for hit in json.loads(done.out)] == ["p"] * 3
    assert all((tmp_path / name).exists() for name in ("audit/audit.html", "runs/shop/report.html", "found.html"))


@pytest.mark.slow
def test_the_vectors_go_into_a_database_which_notices_another_model(aligned, command, tmp_path):
    embed, load, answer, refresh, train, replace = blocks_of("docs/updating.md")

    def shell(block):
        for line in block.splitlines():
            done = command(*shlex.split(line)[1:])
            assert done.code == 0, done.out + done.err

    def catalogue(numbers):
        for n in numbers:
            if not (tmp_path / f"{n}.png").exists():
                photo(n).save(tmp_path / f"{n}.png")
        rows = (f"{n}.png,{label(n)} {n},{'Red' if n % 40 == 0 else 'Blue'}\n" for n in numbers)
        (tmp_path / "catalogue.csv").write_text("image,title,colour\n" + "".join(rows))

    def found():
        done = python("-c", load + answer, cwd=tmp_path)
        return sorted(line.split()[0] for line in done.stdout.splitlines()) or done.stderr

    catalogue(range(100))
    start = f"--init {aligned('siglip')} --train.steps 2 --train.keep last"
    shell(f"vtssl pretrain --config adapt --data.train catalogue.csv {start} --out runs/shop")
    shell(embed)
    assert found() == ["0.png", "40.png", "80.png"]
    catalogue(range(10, 130))
    shell(refresh)
    assert found() == ["120.png", "40.png", "80.png"]
    shell(train.replace("--out", "--train.steps 2 --train.keep last --out") + replace)
    assert "those of another model" in found()


def test_the_first_commands_of_the_readme_work(follow, tmp_path):
    printed = follow(line for line in blocks_of("README.md")[0].splitlines() if line.startswith("vtssl "))
    assert list(printed) == ["pretrain", "evaluate", "search", "export"]
    assert (tmp_path / "my-siglip/model.safetensors").exists()
