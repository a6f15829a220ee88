"""Seconds that `vtssl check-data` takes on a CSV file, for each number of rows. An image has five rows."""

import argparse
import csv
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image


def seconds(rows: int, split_column: bool) -> float:
    with tempfile.TemporaryDirectory() as folder, Path(folder, "m.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "caption", "split" if split_column else "note"])
        for image in range(rows // 5):
            # Lossless and tiny, so that no two are copies and the time is not Pillow's.
            Image.new("RGB", (8, 8), tuple(image.to_bytes(3))).save(Path(folder, f"{image}.png"))
            split = {0: "val", 1: "test"}.get(image % 10, "train")
            writer.writerows([f"{image}.png", f"a dog on beach {image}, seen {n} times", split] for n in range(5))
        file.flush()
        command = [sys.executable, "-m", "vtssl", "check-data", "--data.train", file.name]
        started = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, cwd=folder)
        return time.perf_counter() - started


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", type=int, nargs="+")
    parser.add_argument("--split-column", action="store_true")
    given = parser.parse_args()
    for count in given.rows:
        print(f"{count:,} rows: {seconds(count, given.split_column):.1f} s", flush=True)
