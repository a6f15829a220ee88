"""`vtssl pretrain`, as a script for `accelerate launch` or torchrun."""

import sys

from vtssl.cli import program

if __name__ == "__main__":
    sys.exit(program("pretrain"))
