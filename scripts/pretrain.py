"""`vtssl pretrain`, as a script for `accelerate launch` or torchrun."""

import sys

from vtssl.cli import main

if __name__ == "__main__":
    sys.exit(main(["pretrain", *sys.argv[1:]]))
