from argparse import ArgumentParser

from vtssl.cli import settings
from vtssl.console import is_main_process, log
from vtssl.errors import InputError
from vtssl.settings.config import SCHEMA


def run(parser: ArgumentParser, argv: list[str]) -> None:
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
