"""`vtssl prepare`: public data sets, downloaded into their official layouts."""

from pathlib import Path

from vtssl.console import log, say_next
from vtssl.data.sources.download import Archive, fetch_and_unpack
from vtssl.files import locked

SERVERS = {
    "coco": "http://images.cocodataset.org",
    "omniglot": "https://github.com/brendenlake/omniglot/raw/master/python",
    "cifar10": "https://www.cs.toronto.edu/~kriz",
}

# Sizes and checksums as TensorFlow Datasets lists them, in url_checksums/.
COCO_ARCHIVES = {
    2017: (
        Archive(
            "annotations/annotations_trainval2017.zip",
            252907541,
            "113a836d90195ee1f884e704da6304dfaaecff1f023f49b6ca93c4aaae470268",
        ),
        Archive("zips/val2017.zip", 815585330, "4f7e2ccb2866ec5041993c9cf2a952bbed69647b115d0f74da7ce8f4bef82f05"),
        Archive(
            "zips/train2017.zip",
            19336861798,
            "69a8bb58ea5f8f99d24875f21416de2e9ded3178e903f1f7603e283b9e06d929",
        ),
    ),
    2014: (
        Archive(
            "annotations/annotations_trainval2014.zip",
            252872794,
            "031296bbc80c45a1d1f76bf9a90ead27e94e99ec629208449507a4917a3bf009",
        ),
        Archive("zips/val2014.zip", 6645013297, "fe9be816052049c34717e077d9e34aa60814a55679f804cd043e3cbee3b9fde0"),
        Archive(
            "zips/train2014.zip",
            13510573713,
            "ede4087e640bddba550e090eae701092534b554b42b05ac33f0300b984b31775",
        ),
    ),
}
ARCHIVES = {
    "omniglot": (
        Archive("images_background.zip", 9464212, "ad41ab679c8b5d90b271ef46be6987cc81211774a695c29dcc5367b2b26ee640"),
        Archive("images_evaluation.zip", 6462886, "1f61a8f3366785b057fc117d9228e78a16e3d976c8953b2a10fcc74cf0609cee"),
    ),
    "cifar10": (
        Archive(
            "cifar-10-binary.tar.gz", 170052171, "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd"
        ),
    ),
}


def prepare(name: str, out: Path, mirror: str | None, year: int = 2017) -> None:
    server = (mirror or SERVERS[name]).rstrip("/")
    with locked(out, f"Another download is filling {out}. Wait for it to end."):
        for archive in COCO_ARCHIVES[year] if name == "coco" else ARCHIVES[name]:
            fetch_and_unpack(archive._replace(url=f"{server}/{archive.url}"), out)
    log.info(f"Done. You may delete {out / 'archives'}.")
    say_next("pretrain", "--config", name, "--data.root", out)
