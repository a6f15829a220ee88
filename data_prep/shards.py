"""`vtssl prepare shards`, as a script."""

import sys

from vtssl.cli import main

if __name__ == "__main__":
    sys.exit(main(["prepare", "shards", *sys.argv[1:]]))
