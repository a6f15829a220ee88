import pytest
from support import settings_file, tiny

from vtssl.console import track

CODE = "\x1b]0;title\x07"


def test_pretrain_spells_out_the_control_codes_in_its_folders_name(scenes, tmp_path, command):
    settings_file(tiny(scenes, tmp_path / "run", {"train.steps": 0}), tmp_path / "config.yaml")
    done = command("pretrain", "--config", tmp_path / "config.yaml", "--out", f"run{CODE}")
    assert (done.code, done.out) == (0, "run\\x1b]0;title\\x07\n") and "\x1b" not in done.err


def test_so_does_the_title_of_a_progress_bar(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    list(track(range(2), f"Reading {CODE}", 2))
    assert "Reading \\x1b]0;title\\x07" in capsys.readouterr().err


def test_so_do_the_path_of_a_report_and_a_mistyped_command_line(own_run, command, capsys):
    assert "\x1b" not in command("report", own_run.rename(own_run.with_name(CODE))).out
    with pytest.raises(SystemExit):
        command("report", "run", CODE)
    assert "\x1b" not in capsys.readouterr().err
