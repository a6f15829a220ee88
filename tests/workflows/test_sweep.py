import csv
import json
import statistics
import sys

import psutil
import pytest
import yaml
from launching import finish, started, steps_logged, wait_until
from support import TINY_VIEWS, assert_same_weights, tiny_views

import vtssl
from vtssl.formats import upgrade
from vtssl.reporting.summary import Mean
from vtssl.settings.schema import presets
from vtssl.settings.sweeps import read_sweep

MARKUP = "=1+1 <i>$\\frac$ 犬"


@pytest.fixture
def write(drawings, tmp_path):
    def sweep_file(**content):
        settings = TINY_VIEWS | {"preset": "omniglot", "data.root": str(drawings), "train.steps": None}
        content = {"settings": settings | {"train.epochs": 2}, "measure": ["neighbours.top1"]} | content
        (tmp_path / "mine.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
        return str(tmp_path / "mine.yaml")

    return sweep_file


def table(folder):
    with (folder / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.slow
def test_a_sweep_outlives_a_failed_cell_reports_it_and_resumes(command, write, tmp_path):
    variants = {MARKUP: {"objective.bound": "js"}, "too large": {"train.batch_size": 19}}
    flags, out = (
        ["sweep", write(variants=variants, grid={"train.lr": [0.01]}, seeds=[0, 1]), "--out", "out"],
        tmp_path / "out",
    )
    done = command(*flags)
    assert (done.code, "there are 18 training classes" in done.err) == (1, True)
    rows = table(out)
    good = [row for row in rows if not row["failure"]]
    assert [(row["variant"], row["seed"]) for row in good] == [(f"'{MARKUP}", "0"), (f"'{MARKUP}", "1")]
    figures = [json.loads((out / row["folder"] / "eval/neighbours.json").read_text())["top1"] for row in good]
    assert [float(row["neighbours.top1"]) for row in good] == figures
    assert vtssl.Config.load(out / good[1]["folder"] / "config.yaml").objective.bound == "js"
    page = (out / "report.html").read_text()
    assert f"{statistics.mean(figures):.4f} ±" in page and f"{statistics.mean(figures):.4f} ±" in done.out
    assert ("<i>" in page, "2 of 4 runs" in page, "18 training classes" in page) == (False, True, True)
    (out / "report.html").unlink()
    assert command("report", out).code == 0
    assert (out / "report.html").read_text() == page

    again = command(*flags)
    assert (again.err.count("Cell "), table(out)) == (2, rows)
    # Figures of other settings are not passed off as these.
    assert "holds another run" in command(*flags, "--objective.temperature", 0.2, "--seeds", 0).err
    assert not any(row["neighbours.top1"] for row in table(out))


def test_a_curve_ends_as_the_unbroken_run_does(command, write, drawings, tmp_path):
    assert command("sweep", write(curve=[0, 1, 50]), "--out", "out", "--train.epochs", 3).code == 0
    rows = table(tmp_path / "out")
    assert [row["epochs"] for row in rows] == ["0", "1", "3"]
    unbroken = vtssl.pretrain(tiny_views(drawings, tmp_path / "run", {"train.steps": None, "train.epochs": 3}))
    assert_same_weights(tmp_path / "out" / rows[0]["folder"], unbroken)


@pytest.mark.slow
def test_later_seeds_variants_and_measures_join_the_earlier_ones(command, write, tmp_path):
    content = {"variants": {"a": {}, "b": {"train.lr": 0.01}}, "curve": [1]}
    for flags in (["--only", "a"], ["--only", "b", "--seeds", 1]):
        assert command("sweep", write(**content), "--out", "out", *flags).code == 0
    more = write(**content, measure=["neighbours.top1", "neighbours.images"])
    assert command("sweep", more, "--out", "out", "--only", "a").code == 0
    rows = {(row["variant"], row["epochs"]): row for row in table(tmp_path / "out")}
    assert [bool(row["neighbours.top1"]) for row in rows.values()] == [True] * 4
    assert (rows["a", "1"]["neighbours.images"], rows["a", "2"]["neighbours.images"]) == ("", "12")


def test_an_annealed_run_is_not_extended_and_passed_off_as_a_longer_one(command, write):
    flags = ["sweep", write(), "--out", "out", "--train.schedule", "cosine"]
    assert command(*flags).code == 0
    assert "another schedule" in command(*flags, "--train.epochs", 3).err


@pytest.mark.slow
def test_one_root_is_refused_for_a_sweep_of_two_data_sets():
    with pytest.raises(vtssl.Error, match="several data sets"):
        read_sweep("figure-4", {"data.root": "here"}, None, None)
    assert len(read_sweep("figure-4", {"data.root": "here"}, [0], ["cifar10-weight"]).cells) == 6


@pytest.mark.slow
def test_a_killed_cell_is_reported_and_a_signal_stops_the_sweep_with_a_checkpoint(write, tmp_path):
    file, out = write(seeds=[0, 1]), tmp_path / "out"
    first, second = (out / cell.folder for cell in read_sweep(file, {}, None, None).cells)
    with started(sys.executable, "-m", "vtssl", "sweep", file, "--out", out, "--train.epochs", 9999) as process:
        wait_until(lambda: steps_logged(first), process)
        (cell,) = (cell for server in psutil.Process(process.pid).children() for cell in server.children())
        cell.kill()
        wait_until(lambda: steps_logged(second), process)
        process.terminate()
        assert "Traceback" not in finish(process, 130)
    assert ["code -9" in row["failure"] for row in table(out)] == [True, False]
    assert [path.name for path in second.glob("checkpoints/*")] == [f"step-{steps_logged(second):08d}"]


def test_an_interval_is_students():
    assert str(Mean("", {}, 1, [0.1, 0.2, 0.3])) == "0.2000 ± 0.2484"  # 4.303 * 0.1 / sqrt(3)
    assert str(Mean("", {}, 1, [0.1])) == "0.1000"


@pytest.mark.parametrize("name", presets("sweeps"))
@pytest.mark.slow
def test_flags_shrink_every_shipped_sweep(name):
    full, small = read_sweep(name, {}, None, None), read_sweep(name, {"train.epochs": 2}, [7], None)
    seeds = {cell.config.seed for cell in full.cells}
    assert len({cell.folder for cell in full.cells}) == len(full.cells) == len(seeds) * len(small.cells)
    assert {(cell.config.seed, *cell.epochs) for cell in small.cells} == {(7, 2)}


@pytest.mark.parametrize(
    ("content", "flags", "message"),
    [
        ({"gird": {}}, [], "Did you mean grid?"),
        ({"grid": {"train.lr": 0.1}}, [], "must be a list"),
        ({"grid": {"train.lr": [1, -1]}}, [], "train.lr is -1"),
        ({"grid": {"train.rl": [1]}}, [], "no setting train.rl"),
        ({"grid": {"train.lr": [1, 2]}}, ["--train.lr", 3], "a flag cannot set it"),
        ({"grid": {"image.options.channels": [1, 2]}}, ["--image.options.channels", 3], "a flag cannot set it"),
        ({"grid": {"train.lr": [1, 2]}, "variants": {"a": {"train.lr": 3}}}, [], "both the grid and the variant"),
        ({"measure": ["top1"]}, [], "such as neighbours.top1"),
        ({"seeds": [1, 1]}, [], "each value once"),
        ({"curve": [1]}, ["--train.schedule", "cosine"], "needs train.schedule constant"),
        ({"variants": {"a": {}}}, ["--only", "b"], "variants are: a"),
        ({}, ["--seed", 3], "Use --out and seeds"),
    ],
)
def test_a_mistake_is_refused_before_any_cell_runs(command, write, tmp_path, content, flags, message):
    done = command("sweep", write(**content), "--out", "out", *flags)
    assert (done.code, message in done.err, (tmp_path / "out").exists()) == (2, True, False), done.err


@pytest.mark.slow
def test_a_version_1_sweep_keeps_the_presets_of_panels_that_are_not_chosen(command, write, tmp_path):
    (out := tmp_path / "out").mkdir()
    (out / "sweep.json").write_text('{"format_version": 1, "title": "mine", "rows": []}')
    file = write(panels={"A": {}, "B": {"settings": {"preset": "cifar10"}}})
    assert command("sweep", file, "--out", out, "--only", "A").code == 0
    stored = json.loads((out / "sweep.json").read_text())["presets"]
    assert all(stored[name] == upgrade.sweep_presets({})[name] for name in ("omniglot", "cifar10", "coco", "demo"))
