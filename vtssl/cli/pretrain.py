from argparse import ArgumentParser

from vtssl.cli import settings
from vtssl.config import SCHEMA
from vtssl.config_files import DEFAULT_PRESET
from vtssl.console import is_main_process


def run(parser: ArgumentParser, argv: list[str]) -> None:
    settings.add_config_flag(parser, DEFAULT_PRESET)
    _, given = settings.parse(parser, argv, offered=lambda key: key != "preset")
    config = SCHEMA.build(given)
    from vtssl.workflows.pretrain import pretrain

    folder = pretrain(config)
    if is_main_process():
        print(folder)
