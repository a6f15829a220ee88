"""Peak memory of ResNet50 and BERT-base with a batch of 512 in micro-batches of 16, against a batch of 16."""

import argparse
import tempfile

from measure import in_fresh_process, megabytes

import vtssl


def peak(root: str, precision: str, batch_size: int) -> float:
    # Two steps, since AdamW's moments first exist in the second. No worker, so the pixels are in this process.
    settings = {"data.root": root, "data.workers": 0, "train.steps": 2, "train.precision": precision}
    with tempfile.TemporaryDirectory() as out:
        batch = {"train.batch_size": batch_size, "train.micro_batch_size": 16}
        vtssl.pretrain(vtssl.Config.load("coco-paper", settings | batch | {"out": out}))
    return megabytes("VmHWM")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="COCO, or a part of it with at least 512 images")
    parser.add_argument("--precision", default="auto")
    arguments = parser.parse_args()
    small, large = (in_fresh_process(peak, arguments.root, arguments.precision, size) for size in (16, 512))
    pixels = 512 * 3 * 224 * 224 / 1e6
    print(f"batch 16: {small:.0f} MB; batch 512: {large:.0f} MB, of which {pixels:.0f} MB are pixels")
    print(f"without the pixels: {(large - pixels) / small:.2f} times")
