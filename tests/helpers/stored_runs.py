"""What the script that stores a release's runs shares with the tests that open them."""

import contextlib
import json
import os
import re
from argparse import ArgumentParser
from pathlib import Path
from unittest import mock

from own_terms import Decorrelation
from support import edit_json

import vtssl
from vtssl.cli import settings
from vtssl.settings.config import SCHEMA

# A run stores absolute paths, which the tests replace.
HOME = Path("/tmp/vtssl-stored")
AS_IN_FORMAT_1 = {"data.group_column": None, "data.split_column": None, "data.label_separator": ",;|"}
AS_IN_FORMAT_1 |= {"train.drop_wrong_pairs": False}
TEXTS = ["a red star", "There is a blue ring near a green bar."]


def pretrain_with_term(words):
    settings.add_config_flag(parser := ArgumentParser(), "coco")
    arguments, given = settings.parse(parser, words, lambda key: key != "preset")
    terms = {"barlow": vtssl.Term(Decorrelation(4), weight=0.4, joint=True)}
    return vtssl.pretrain(SCHEMA.build(given, arguments.typed), terms=terms)


@contextlib.contextmanager
def as_indexed(home, libraries):
    """Fixes what an index's keys hold beside the images: their paths, their times and the libraries' versions."""
    real = os.path.realpath
    with (
        contextlib.chdir(home),
        mock.patch("os.path.realpath", lambda path, **options: path if path == "images" else real(path, **options)),
        mock.patch("vtssl.network.identity.version", libraries.get),
    ):
        yield


def set_times(folder):
    for file in folder.iterdir():
        os.utime(file, (10**9, 10**9))


def as_format_1(run):
    """Takes from a run what format 1 did not store."""
    for file in (*run.rglob("trained-on.npz"), *run.rglob("images.safetensors")):
        file.unlink()
    for state in run.rglob("state.json"):
        edit_json(
            state, lambda stored: [stored["sha256"].pop(n, None) for n in ("trained-on.npz", "images.safetensors")]
        )
    stored = json.loads((run / "run.json").read_text())
    kept = {key: stored[key] for key in ("steps", "processes", "precision", "data_fingerprint")}
    (run / "run.json").write_text(json.dumps({"format_version": 1} | kept))
    (run / "config.yaml").write_text(
        re.sub(r"  (split_column|allow_overlap): .*\n", "", (run / "config.yaml").read_text())
    )
