from argparse import ArgumentParser
from pathlib import Path

from vtssl.console import printable
from vtssl.settings.sweeps import DESCRIPTION
from vtssl.storage.runs import Run


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN_OR_SWEEP", help="its folder")
    folder = parser.parse_args(argv).folder.expanduser()
    from vtssl.reporting.report import write_report
    from vtssl.reporting.sweep_report import write_sweep_report

    page = write_sweep_report(folder) if (folder / DESCRIPTION).exists() else write_report(Run(folder))
    print(printable(str(page)))
