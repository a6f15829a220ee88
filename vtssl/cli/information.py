from argparse import ArgumentParser

from vtssl.cli import settings
from vtssl.cli.evaluate import add_out
from vtssl.console import is_main_process, log
from vtssl.settings.config import names_data


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="the run folder")
    add_out(parser)
    arguments, given = settings.parse(parser, argv, _offered)
    settings.refuse_others(given, _offered, "information")
    from vtssl.reporting.tables import print_information
    from vtssl.workflows.evaluate import information

    result = information(arguments.run, given, arguments.out)
    if is_main_process():
        print_information(result)
    log.info("Next: docs/information.md shows how to choose objective.inverse by these figures.")


def _offered(key: str) -> bool:
    return names_data(key) or key in ("device", "information.images", "information.estimator")
