"""The commands that train."""

import sys
import time
from argparse import ArgumentParser, ArgumentTypeError
from pathlib import Path

from vtssl.cli import settings
from vtssl.console import is_main_process, log, printable, printable_lines, say_next
from vtssl.errors import InputError
from vtssl.settings.config import SCHEMA, names_data
from vtssl.settings.schema import DEFAULT_PRESET, presets
from vtssl.settings.sweeps import read_sweep


def run_demo(parser: ArgumentParser, argv: list[str]) -> None:
    parser.epilog = "The other settings of `vtssl pretrain` work here too."
    arguments, given = settings.parse(
        parser, argv, offered=lambda key: key in ("out", "seed", "train.epochs", "device")
    )
    if given.keys() & {"data.root", "data.train"}:
        raise InputError("The demo draws its own data. For its small towers on yours: vtssl pretrain --config demo")
    config = SCHEMA.build({"preset": "demo"} | given, arguments.typed)
    from vtssl.reporting.tables import print_side_by_side
    from vtssl.workflows.demo import demo

    results = demo(config)
    if is_main_process():
        print_side_by_side(results)
    log.info("Next, with your own images and captions: vtssl check-data --data.train captions.csv")


def run_pretrain(parser: ArgumentParser, argv: list[str]) -> None:
    started = time.monotonic()
    settings.add_config_flag(parser, DEFAULT_PRESET)
    about = "print the plan, with its time, memory and disk, and train nothing"
    parser.add_argument("--dry-run", action="store_true", help=about)
    parser.epilog = "--help-all and docs/settings.md list every setting. Repeat a command to resume its run."
    arguments, given = settings.parse(parser, argv, offered=lambda key: key != "preset", short_help=True)
    config = SCHEMA.build(given, arguments.typed)
    from vtssl.training.own_code import OwnCode
    from vtssl.workflows.pretrain import launch_run

    folder = launch_run(config, OwnCode({}, None, {}, ()), started, print if arguments.dry_run else None)
    if arguments.dry_run:
        return
    if is_main_process():
        print(printable(str(folder)))
    say_next("evaluate", folder)


def run_sweep(parser: ArgumentParser, argv: list[str]) -> int:
    parser.epilog = "Any setting of `vtssl pretrain` applies to every cell. Exits 1 if a cell failed."
    parser.add_argument("sweep", metavar="NAME_OR_FILE", help=f"a YAML file, or one of {', '.join(presets('sweeps'))}")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="repeat the command to resume there")
    parser.add_argument("--seeds", type=int, nargs="+", metavar="N", help="in place of the sweep's own")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="run only these panels or variants")
    about = "the data to score (default: val). test is data.test or the source's own, and goes to DIR/test"
    parser.add_argument("--split", choices=("val", "test"), default="val", help=about)
    arguments, given = settings.parse(parser, argv, offered=lambda key: key in ("data.root", "train.epochs", "device"))
    plan, out = read_sweep(arguments.sweep, given, arguments.seeds, arguments.only), arguments.out.expanduser()
    plan = plan.on_test() if arguments.split == "test" else plan
    from vtssl.reporting.summary import failures, summarise, unchecked_note
    from vtssl.reporting.tables import print_means
    from vtssl.workflows.sweep import sweep

    rows = sweep(plan, out)
    for summary in summarise(rows):
        print_means(summary.title, summary.final(), in_steps=any(row["steps"] is not None for row in rows))
    if note := unchecked_note(rows):
        log.warning(note)
    log.info(f"Next: open {plan.results(out) / 'report.html'}. Every figure is in results.csv beside it.")
    for folder, failure in (failed := failures(rows)).items():
        print(printable_lines(f"vtssl: {folder} failed: {failure}"), file=sys.stderr)
    return 1 if failed else 0


def run_word2vec(parser: ArgumentParser, argv: list[str]) -> None:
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
    arguments, given = settings.parse(parser, argv, _for_word2vec, takes=_for_word2vec)
    if arguments.vectors and not arguments.analogies:
        raise InputError("--vectors needs --analogies to score them on.")
    config = SCHEMA.instantiate(given).resolved()
    from vtssl.network.towers.word_vectors import read_vectors
    from vtssl.reporting.tables import print_analogies
    from vtssl.workflows.word2vec import Recipe, read_analogies, score_analogies, train_vectors

    questions = read_analogies(arguments.analogies, config.data.encoding) if arguments.analogies else None
    if arguments.out:
        train_vectors(config, Recipe(*(getattr(arguments, name) for name in Recipe._fields)), arguments.out)
    if questions:
        print_analogies(score_analogies(read_vectors(arguments.out or arguments.vectors), questions))


def _for_word2vec(key: str) -> bool:
    return key == "seed" or names_data(key)


def _path(text: str) -> Path:
    return Path(text).expanduser()


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text} is not a whole number of 1 or more")
    return int(text)
