from argparse import ArgumentParser
from pathlib import Path

from vtssl.runs import Run


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="the run folder")
    arguments = parser.parse_args(argv)
    from vtssl.reporting.report import write_report

    print(write_report(Run(arguments.run.expanduser())))
