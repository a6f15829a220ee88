"""`vtssl linear-eval`, as a script."""

import sys

from vtssl.cli import main

if __name__ == "__main__":
    sys.exit(main(["linear-eval", *sys.argv[1:]]))
