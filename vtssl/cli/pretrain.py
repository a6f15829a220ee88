from argparse import ArgumentParser

from vtssl.cli import settings
from vtssl.console import is_main_process
from vtssl.settings.config import SCHEMA
from vtssl.settings.schema import DEFAULT_PRESET


def run(parser: ArgumentParser, argv: list[str]) -> None:
    settings.add_config_flag(parser, DEFAULT_PRESET)
    _, given = settings.parse(parser, argv, offered=lambda key: key != "preset")
    config = SCHEMA.build(given)
    from vtssl.workflows.pretrain import pretrain

    folder = pretrain(config)
    if is_main_process():
        print(folder)
