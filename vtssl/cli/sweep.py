import sys
from argparse import ArgumentParser
from pathlib import Path

from vtssl.cli import settings
from vtssl.console import log, printable_lines
from vtssl.settings.schema import presets
from vtssl.settings.sweeps import read_sweep


def run(parser: ArgumentParser, argv: list[str]) -> int:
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
    from vtssl.reporting.summary import failures, summarise
    from vtssl.reporting.tables import print_means
    from vtssl.workflows.sweep import sweep

    rows = sweep(plan, out)
    for summary in summarise(rows):
        print_means(summary.title, summary.final(), in_steps=any(row["steps"] is not None for row in rows))
    log.info(f"Next: open {plan.results(out) / 'report.html'}. Every figure is in results.csv beside it.")
    for folder, failure in (failed := failures(rows)).items():
        print(printable_lines(f"vtssl: {folder} failed: {failure}"), file=sys.stderr)
    return 1 if failed else 0
