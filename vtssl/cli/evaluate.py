from argparse import ArgumentParser

from vtssl.cli import settings
from vtssl.console import is_main_process, say_next
from vtssl.settings.config import for_probes


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", metavar="RUN", help="a run folder, or a CLIP or SigLIP model by name or folder")
    about = "the data to score (default: val). test is data.test or the source's own, and goes to eval/test/"
    parser.add_argument("--split", choices=("val", "test"), default="val", help=about)
    add_out(parser)
    arguments, given = settings.parse(parser, argv, offered=for_probes)
    settings.refuse_others(given, lambda key: not key.startswith("information."), "evaluate")
    from vtssl.reporting.tables import print_results
    from vtssl.workflows.evaluate import evaluate

    results = evaluate(arguments.run, given, split=arguments.split, out=arguments.out)
    if is_main_process():
        print_results(results)
    inputs = ["--images", "FOLDER"] if any("images" in result for result in results.values()) else ["--texts", "FILE"]
    say_next("embed", arguments.run, *inputs, "--out", "features.npz")


def add_out(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="write the results here, and nothing to the run's folder")
