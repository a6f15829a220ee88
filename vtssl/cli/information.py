from argparse import ArgumentParser

from vtssl.cli import settings
from vtssl.config import names_data
from vtssl.console import is_main_process
from vtssl.reporting.tables import print_information


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="the run folder")
    own = ("information.images", "information.estimator")
    arguments, given = settings.parse(parser, argv, offered=lambda key: names_data(key) or key in own)
    from vtssl.workflows.evaluate import information

    result = information(arguments.run, given)
    if is_main_process():
        print_information(result)
