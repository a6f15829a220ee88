"""What the script that stores a release's runs shares with the tests that open them."""

import contextlib
import os
from argparse import ArgumentParser
from pathlib import Path
from unittest import mock

from own_terms import Decorrelation

import vtssl
from vtssl.cli import settings
from vtssl.settings.config import SCHEMA

# A run stores absolute paths, which the tests replace.
HOME = Path("/tmp/vtssl-stored")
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
        mock.patch("vtssl.inference.keys.version", libraries.get),
    ):
        yield


def set_times(folder):
    for file in folder.iterdir():
        os.utime(file, (10**9, 10**9))
