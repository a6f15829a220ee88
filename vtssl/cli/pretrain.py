from argparse import ArgumentParser

from vtssl.cli import settings
from vtssl.console import is_main_process, printable, say_next
from vtssl.settings.config import SCHEMA
from vtssl.settings.schema import DEFAULT_PRESET


def run(parser: ArgumentParser, argv: list[str]) -> None:
    settings.add_config_flag(parser, DEFAULT_PRESET)
    parser.epilog = "--help-all and docs/settings.md list every setting. Repeat a command to resume its run."
    arguments, given = settings.parse(parser, argv, offered=lambda key: key != "preset", short_help=True)
    config = SCHEMA.build(given, arguments.typed)
    from vtssl.workflows.pretrain import pretrain

    folder = pretrain(config)
    if is_main_process():
        print(printable(str(folder)))
    say_next("evaluate", folder)
