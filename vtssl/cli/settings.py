"""Settings as flags. `--config` and the flags apply in the order that they are given."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from vtssl.errors import InputError
from vtssl.settings.config import SCHEMA
from vtssl.settings.schema import Layer, leaves, presets

Keys = Callable[[str], bool]


class _Apply(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        layer = SCHEMA.read(value) if flag == "--config" else SCHEMA.check_flag(str(flag)[2:], value)
        namespace.settings = SCHEMA.merge(namespace.settings, layer)
        if flag != "--config" or Path(value).is_file():
            namespace.typed += leaves(layer)


def add_config_flag(parser: argparse.ArgumentParser, default: str) -> None:
    about = f"a YAML file, or a preset: {', '.join(presets())} (default: {default}). A later one wins."
    parser.add_argument("--config", action=_Apply, metavar="NAME_OR_FILE", help=about)


def parse(
    parser: argparse.ArgumentParser, argv: Sequence[str], offered: Keys, takes: Keys = bool, short_help: bool = False
) -> tuple[argparse.Namespace, Layer]:
    """The command's own arguments, and the settings. `--help` lists those that are `offered`.

    It refuses those that the command never `takes`. With `short_help` it lists only the common ones.
    """
    if short_help:
        parser.add_argument("--help-all", action="help", help=f"show all {len(SCHEMA.types) - 1} settings and exit")
    parser.usage = f"{parser.format_usage().removeprefix('usage: ').rstrip()} [--SETTING VALUE ...]"
    groups: dict[str, Any] = {}
    for key in filter(offered, SCHEMA.types):
        section = key.rpartition(".")[0]
        if section not in groups:
            groups[section] = parser.add_argument_group(SCHEMA.title(section))
        shown = not short_help or "--help-all" in argv or SCHEMA.rules[key].common
        # A boolean's flag alone means true.
        bare: dict[str, Any] = {"nargs": "?", "const": "true"} if SCHEMA.types[key][0] is bool else {}
        about = SCHEMA.help[key].replace("%", "%%") if shown else argparse.SUPPRESS
        groups[section].add_argument(f"--{key}", action=_Apply, metavar=SCHEMA.placeholder(key), help=about, **bare)
    # The rest are options, such as --image.options.depth, or mistakes that the settings can explain.
    flags = {word.partition("=")[0] for word in argv if word.startswith("--") and word != "--"}
    for flag in flags - parser._option_string_actions.keys():
        parser.add_argument(flag, action=_Apply, nargs="?", const="", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv, argparse.Namespace(settings={}, typed=[]))
    if others := [key for key in arguments.settings if not takes(key)]:
        raise InputError(f"{others[0]} has no effect on `{parser.prog}`. Its --help lists the settings that do.")
    return arguments, arguments.settings
