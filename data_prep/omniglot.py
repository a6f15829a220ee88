"""`vtssl prepare omniglot`, as a script."""

import sys

from vtssl.cli import program

if __name__ == "__main__":
    sys.exit(program("prepare", "omniglot"))
