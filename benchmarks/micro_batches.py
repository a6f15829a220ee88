"""Peak memory of ResNet50 and BERT-base with a batch of 512 in micro-batches of 16, against a batch of 16."""

import argparse
import tempfile

from measure import in_fresh_process, megabytes

import vtssl


def peak(given: argparse.Namespace, batch_size: int) -> float:
    # Two steps, since AdamW's moments first exist in the second. No worker, so the pixels are in this process.
    settings = {"data.root": given.root, "data.workers": 0, "train.steps": 2, "train.precision": given.precision}
    with tempfile.TemporaryDirectory() as out:
        batch = {"train.batch_size": batch_size, "train.micro_batch_size": given.micro_batch}
        vtssl.pretrain(vtssl.Config.load(given.config, settings | batch | {"out": out}))
    return megabytes("VmHWM")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="COCO, or a part of it with at least a batch of images")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--config", default="coco-paper", help="default: %(default)s")
    parser.add_argument("--batch", type=int, default=512)
    parser.add_argument("--micro-batch", type=int, default=16)
    given = parser.parse_args()
    micro, batch = given.micro_batch, given.batch
    small, large = (in_fresh_process(peak, given, size) for size in (micro, batch))
    pixels = batch * 3 * vtssl.Config.load(given.config).data.image_size ** 2 / 1e6
    print(f"batch {micro}: {small:.0f} MB; batch {batch}: {large:.0f} MB, of which {pixels:.0f} MB are pixels")
    print(f"without the pixels: {(large - pixels) / small:.2f} times")
