from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from vtssl.cli import settings
from vtssl.errors import InputError
from vtssl.settings.config import SCHEMA, names_data


def run(parser: ArgumentParser, argv: list[str]) -> None:
    vectors = parser.add_mutually_exclusive_group(required=True)
    vectors.add_argument("--out", type=_path, metavar="FILE", help="train, and write this file; a .bin is binary")
    vectors.add_argument("--vectors", type=_path, metavar="FILE", help="only score the vectors in this file")
    parser.add_argument("--analogies", type=_path, metavar="FILE", help="questions in word2vec's format")
    parser.add_argument("--method", choices=("skip-gram", "cbow"), default="skip-gram", help="default: %(default)s")
    for flag, default, about in (
        ("--dimensions", 100, "the length of a vector"),
        ("--window", 5, "the most words on either side that count as a word's context"),
        ("--min-count", 5, "rarer words get no vector"),
        ("--epochs", 5, "passes over the text"),
    ):
        parser.add_argument(flag, type=_positive, default=default, metavar="N", help=f"{about} (default: {default})")
    arguments, given = settings.parse(parser, argv, offered=_offered)
    settings.refuse_others(given, _offered, "word2vec")
    if arguments.vectors and not arguments.analogies:
        raise InputError("--vectors needs --analogies to score them on.")
    config = SCHEMA.instantiate(given).resolved()
    from vtssl.evaluation.analogies_file import read_analogies
    from vtssl.network.towers.word_vectors import read_vectors
    from vtssl.reporting.tables import print_analogies
    from vtssl.workflows.word2vec import Recipe, score_analogies, train_vectors

    questions = read_analogies(arguments.analogies, config.data.encoding) if arguments.analogies else None
    if arguments.out:
        train_vectors(config, Recipe(*(getattr(arguments, name) for name in Recipe._fields)), arguments.out)
    if questions:
        print_analogies(score_analogies(read_vectors(arguments.out or arguments.vectors), questions))


def _offered(key: str) -> bool:
    return key == "seed" or names_data(key)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)
