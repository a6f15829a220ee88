import json
from argparse import ArgumentParser

from vtssl.cli import settings
from vtssl.console import is_main_process
from vtssl.errors import InputError
from vtssl.settings.config import for_probes


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("runs", nargs="+", metavar="RUN", help="runs, or CLIP or SigLIP models by name or folder")
    parser.add_argument("--json", action="store_true", help="print a JSON list with an entry for each metric")
    parser.add_argument("--split", choices=("val", "test"), default="val", help="the data to compare on (default: val)")
    parser.epilog = "Each run is compared with the first. With data or probe settings, all are evaluated on those."
    arguments, given = settings.parse(parser, argv, offered=for_probes)
    settings.refuse_others(given, for_probes, "compare")
    if len(set(arguments.runs)) < max(2, len(arguments.runs)):
        raise InputError("Name two different runs or more. To see what training gained, use `vtssl evaluate`.")
    from vtssl.reporting.tables import print_comparison
    from vtssl.workflows.compare import compare

    rows = compare(arguments.runs, given, arguments.split)
    if is_main_process() and arguments.json:
        print(json.dumps(rows, indent=2))
    elif is_main_process():
        print_comparison(rows)
