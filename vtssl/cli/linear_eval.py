from argparse import ArgumentParser

from vtssl.cli import settings
from vtssl.cli.evaluate import add_out
from vtssl.console import is_main_process, say_next
from vtssl.settings.config import for_probes


def run(parser: ArgumentParser, argv: list[str]) -> None:
    parser.add_argument("run", nargs="?", default="runs/coco", metavar="RUN", help="default: %(default)s")
    add_out(parser)
    arguments, given = settings.parse(parser, argv, offered=for_probes)
    from vtssl.reporting.tables import print_results
    from vtssl.workflows.evaluate import linear_eval

    result = linear_eval(arguments.run, given, out=arguments.out)
    if is_main_process():
        print_results({"linear": result})
    say_next("evaluate", arguments.run, *(word for word in argv if word != arguments.run))
