"""No command writes over a file that vtssl did not make."""

import shutil

import pytest
from support import draw_characters, settings_file, tiny, tiny_views

import vtssl
from vtssl.formats.files import write_versioned
from vtssl.workflows.sweep_figures import sweep_report


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def mine(folder, *names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text('{"my": "notes"}')
    return contents(folder)


NAMES = "run.json config.yaml report.html metrics.jsonl information.jsonl wandb-id.txt .lock .evaluation.lock"
FOLDERS = "model checkpoints eval cache tensorboard wandb .partial"


@pytest.mark.parametrize("name", [*NAMES.split(), *(f"{folder}/notes.txt" for folder in FOLDERS.split())])
def test_a_new_run_refuses_a_folder_with_a_name_that_it_may_write(name, scenes, command, tmp_path):
    before = mine(tmp_path / "out", name)
    done = command("pretrain", "--config", settings_file(tiny(scenes, "out"), tmp_path / "tiny.yaml"))
    assert (done.code, f"{name.partition('/')[0]} was not written by vtssl" in done.err) == (2, True)
    assert contents(tmp_path / "out") == before


def test_all_that_a_run_writes_is_among_those_names_and_other_files_stay(scenes, tmp_path):
    before = mine(tmp_path, "notes.txt")
    vtssl.evaluate(vtssl.pretrain(tiny(scenes, tmp_path, {"log.tensorboard": True})))
    assert {path.name for path in tmp_path.iterdir()} <= {"notes.txt", "untrained", *NAMES.split(), *FOLDERS.split()}
    assert before.items() < contents(tmp_path).items()


@pytest.mark.parametrize(
    ("words", "names"),
    [
        (["demo", "--out"], ["run.json", "config.yaml"]),
        (["sweep", "figure-7", "--out"], ["sweep.json", "report.html"]),
        (["report"], ["sweep.json", "report.html"]),
        (["report"], ["run.json", "config.yaml", "report.html"]),
    ],
)
def test_other_commands_leave_a_users_folder_as_it_is(words, names, command, tmp_path):
    before = mine(tmp_path / "out", *names)
    assert (command(*words, "out").code, contents(tmp_path / "out")) == (2, before)


@pytest.mark.parametrize(
    ("word", "name"), [("evaluate", "report.html"), ("report", "report.html"), ("linear-eval", "eval/linear.json")]
)
def test_a_users_file_in_a_run_is_not_replaced(word, name, own_run, command):
    mine(own_run, name)
    assert (command(word, own_run).code, (own_run / name).read_text()) == (2, '{"my": "notes"}')


def test_a_download_does_not_replace_another_file_of_the_archives_name(command, tmp_path):
    mine(tmp_path / "out", "archives/images_background.zip")
    done = command("prepare", "omniglot", "--out", "out", "--mirror", "http://127.0.0.1:1")
    assert (done.code, "not the official archive" in done.err) == (2, True)
    assert (tmp_path / "out/archives/images_background.zip").read_text() == '{"my": "notes"}'


def test_a_users_information_file_outlives_a_resume(own_run, scenes):
    (own_run / "information.jsonl").write_text("my notes\n")
    vtssl.pretrain(tiny(scenes, own_run, {"train.steps": 11}))
    assert (own_run / "information.jsonl").read_text() == "my notes\n"


def test_a_run_that_tracks_information_refuses_a_users_file_of_that_name(tmp_path):
    draw_characters(tmp_path / "data/images_background", range(9))
    draw_characters(tmp_path / "data/images_evaluation", range(9, 30))
    run = vtssl.pretrain(tiny_views(tmp_path / "data", tmp_path / "run"))
    mine(run, "information.jsonl")
    with pytest.raises(vtssl.Error, match=r"information\.jsonl was not written by vtssl"):
        vtssl.pretrain(tiny_views(tmp_path / "data", run, {"train.steps": 5, "information.every": 1}))


@pytest.fixture
def swept(tmp_path):
    """A sweep of one measured cell, with its report."""
    row = {"panel": "", "variant": "a", "point": {}, "seed": 0, "folder": "a/seed-0", "steps": None, "epochs": 1}
    row |= {"measure": ["neighbours.top1"], "figures": {"neighbours.top1": 0.5}, "failure": None}
    write_versioned(tmp_path / "out/sweep.json", {"title": "mine", "rows": [row]})
    return sweep_report(tmp_path / "out").parent


def test_a_sweep_deletes_only_its_own_stale_plots(swept):
    shutil.copy(swept / "plots/1.svg", swept / "plots/2.svg")
    mine(swept, "plots/3.svg", "plots/2024.svg")
    sweep_report(swept)
    assert {plot.stem for plot in swept.glob("plots/*")} == {"1", "3", "2024"}


@pytest.mark.parametrize("name", ["results.csv", "plots/1.svg"])
def test_a_users_file_in_a_sweep_is_not_replaced(name, swept, command):
    before = mine(swept, name)
    assert (command("report", swept).code, contents(swept)) == (2, before)
