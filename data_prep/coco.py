"""`vtssl prepare coco`, as a script."""

import sys

from vtssl.cli import main

if __name__ == "__main__":
    sys.exit(main(["prepare", "coco", *sys.argv[1:]]))
