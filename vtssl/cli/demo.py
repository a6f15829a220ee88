from argparse import ArgumentParser

from vtssl.cli import settings
from vtssl.console import is_main_process
from vtssl.errors import InputError
from vtssl.reporting.tables import print_side_by_side
from vtssl.settings.config import SCHEMA


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.epilog = "The other settings of `vtssl pretrain` work here too."
    _, given = settings.parse(parser, argv, offered=lambda key: key in ("out", "seed", "train.epochs"))
    if given.keys() & {"data.root", "data.train"}:
        raise InputError("The demo draws its own data. For its small towers on yours: vtssl pretrain --config demo")
    config = SCHEMA.build({"preset": "demo"} | given)
    from vtssl.workflows.demo import demo

    results = demo(config)
    if is_main_process():
        print_side_by_side(results)
