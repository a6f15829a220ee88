"""The `vtssl` command. A command imports torch only once its arguments are known to be right."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from typing import NoReturn

from vtssl.cli.failures import exit_code_of
from vtssl.console import printable, printing_messages
from vtssl.runtime.allocator import restart_keeping_freed_memory

# Each is the function run_<name> in the module of its group.
COMMANDS = {
    "demo": ("training", "generate a small data set, pretrain on it and evaluate; needs no network"),
    "prepare": ("data", "download or generate a data set, or pack one into shards"),
    "check-data": ("data", "read every row and image of a data set, and list its problems"),
    "audit": ("data", "find the pairs that are most likely to be wrong, with wrong labels, copies and strays"),
    "pretrain": ("training", "train the towers, or resume a run"),
    "linear-eval": ("scoring", "fit a linear probe on a run's features"),
    "evaluate": ("scoring", "run every evaluation that the data allows, and write the run's report"),
    "compare": ("scoring", "set the results of runs side by side, with intervals for their differences"),
    "information": ("scoring", "estimate the mutual information between a run's features, captions and labels"),
    "sweep": ("training", "train and evaluate a grid of settings over several seeds"),
    "report": ("scoring", "write the report.html of a run or a sweep again, from its stored results"),
    "search": ("using", "find the images that best match a text, or that are most like an image"),
    "classify": ("using", "label images by class names alone, by a run's own classifier or by its linear probe"),
    "caption": ("using", "write a caption for each image, with a run's caption decoder"),
    "embed": ("using", "write the features of images or texts to an .npz or a .parquet file"),
    "word2vec": ("training", "train word vectors on text, and score them on analogies"),
    "export": ("using", "save a model or a tower for use without vtssl"),
}


_RUN_TOWERS = {"demo", "pretrain", "linear-eval", "evaluate", "information", "sweep"}
_RUN_TOWERS |= {"audit", "embed", "search", "classify", "caption", "export"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(printable(message))


def program(*words: str) -> int:
    """The entry point of a process. `words` come before the command line's arguments."""
    argv = [*words, *sys.argv[1:]]
    if argv and argv[0] in _RUN_TOWERS:
        restart_keeping_freed_memory(argv)
    code = main(argv)
    # A command that never joined a launch need not import torch.
    if not code and (launch := sys.modules.get("vtssl.runtime.launch")):
        launch.leave_launch()
    return code


def main(argv: Sequence[str]) -> int:
    argv = list(argv)
    parser = _Parser(
        "vtssl",
        description="Visual-textual self-supervised pretraining.",
        epilog="commands:\n" + "\n".join(f"  {name:13}{does}" for name, (_, does) in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=metadata.version("vtssl"))
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="each has its own --help")
    command = parser.parse_args(argv[:1] or ["--help"]).command
    group, does = COMMANDS[command]
    run = getattr(import_module(f"vtssl.cli.{group}"), f"run_{command.replace('-', '_')}")
    own = _Parser(f"vtssl {command}", description=f"{does}.", allow_abbrev=False)
    with printing_messages():
        return exit_code_of(lambda: run(own, argv[1:]) or 0)
