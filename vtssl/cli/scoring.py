"""The commands that score a run."""

import json
from argparse import ArgumentParser
from pathlib import Path

from vtssl.cli import settings
from vtssl.console import is_main_process, log, printable, say_next
from vtssl.errors import InputError
from vtssl.settings.config import for_probes, names_data
from vtssl.settings.sweeps import DESCRIPTION
from vtssl.storage.runs import Run


def run_evaluate(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or a CLIP or SigLIP model by name or folder")
    about = "the data to score (default: val). test is data.test or the source's own, and goes to eval/test/"
    parser.add_argument("--split", choices=("val", "test"), default="val", help=about)
    _add_out(parser)
    arguments, given = settings.parse(parser, argv, for_probes, lambda key: not key.startswith("information."))
    from vtssl.reporting.answer import answer
    from vtssl.reporting.tables import print_results
    from vtssl.workflows.borrowed_run import run_for
    from vtssl.workflows.evaluate import evaluate

    run = run_for(Run.at(arguments.run, arguments.split, arguments.out), given)
    results = evaluate(run.path, given, split=run.split, out=run.out)
    if is_main_process():
        print_results(results, answer(run, results))
    inputs = ["--images", "FOLDER"] if any("images" in result for result in results.values()) else ["--texts", "FILE"]
    say_next("embed", arguments.run, *inputs, "--out", "features.npz")


def _add_out(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="write the results here, and nothing to the run's folder")


def run_linear_eval(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", nargs="?", default="runs/coco", metavar="RUN", help="default: %(default)s")
    _add_out(parser)
    arguments, given = settings.parse(parser, argv, offered=for_probes)
    from vtssl.reporting.tables import print_results
    from vtssl.workflows.evaluate import linear_eval

    result = linear_eval(arguments.run, given, out=arguments.out)
    if is_main_process():
        print_results({"linear": result})
    say_next("evaluate", arguments.run, *(word for word in argv if word != arguments.run))


def run_compare(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="runs, or CLIP or SigLIP models by name or folder")
    parser.add_argument("--json", action="store_true", help="print a JSON list with an entry for each metric")
    parser.add_argument("--split", choices=("val", "test"), default="val", help="the data to compare on (default: val)")
    parser.epilog = "Each run is compared with the first. With data or probe settings, all are evaluated on those."
    arguments, given = settings.parse(parser, argv, for_probes, takes=for_probes)
    if len(set(arguments.runs)) < max(2, len(arguments.runs)):
        raise InputError("Name two different runs or more. To see what training gained, use `vtssl evaluate`.")
    from vtssl.reporting.tables import print_comparison
    from vtssl.workflows.compare import compare

    rows = compare(arguments.runs, given, arguments.split)
    if is_main_process() and arguments.json:
        print(json.dumps(rows, indent=2))
    elif is_main_process():
        print_comparison(rows)


def run_information(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="the run folder")
    _add_out(parser)
    arguments, given = settings.parse(parser, argv, _for_information, takes=_for_information)
    from vtssl.reporting.tables import print_information
    from vtssl.workflows.evaluate import information

    result = information(arguments.run, given, arguments.out)
    if is_main_process():
        print_information(result)
    log.info("Next: docs/information.md shows how to choose objective.inverse by these figures.")


def _for_information(key: str) -> bool:
    return names_data(key) or key in ("device", "information.images", "information.estimator")


def run_report(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("folder", type=Path, metavar="RUN_OR_SWEEP", help="its folder")
    folder = parser.parse_args(argv).folder.expanduser()
    from vtssl.reporting.report import write_report
    from vtssl.workflows.sweep_figures import sweep_report

    page = sweep_report(folder) if (folder / DESCRIPTION).exists() else write_report(Run(folder))
    print(printable(str(page)))
