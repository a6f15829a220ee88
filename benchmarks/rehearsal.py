"""The README's COCO commands, word for word, on a generated set with COCO's counts and layout.

They run beside a copy of the package in which only two files differ: the archives are those that this script serves on
loopback, and the preset `coco` has tiny towers and one epoch. Each command is killed once, and then repeated.
"""

import argparse
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import zipfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np
import psutil
import transformers
import yaml
from measure import in_fresh_process, megabytes
from PIL import Image

from vtssl.formats.files import checksum, read_rows
from vtssl.network.towers.networks import quiet
from vtssl.network.towers.tokenizer import learn_tokenizer

ROOT = Path(__file__).parents[1]
# The images and the objects of each split.
COUNTS = {"train2017": (118_287, 860_001), "val2017": (5_000, 36_781)}
CLASSES, SIDE, CAPTIONS_EACH = 80, 32, 5
NAMES = [f"{kind}{number}" for kind in ("thing", "beast") for number in range(CLASSES // 2)]
WORDS = [f"{first}{vowel}{last}" for first in "bdfgklmnprstvw" for vowel in "aeiou" for last in "bdgklmnprstxz"]
# As long as COCO's are on average. They are most of the annotations' size.
OUTLINE = [[123.45] * 56]


def picture(classes: np.ndarray, rng: np.random.Generator) -> bytes:
    """Each class has its colour, so that there is something to learn."""
    levels = np.stack([classes % 4, classes // 4 % 4, classes // 16], axis=1) * (60, 60, 45)
    cells = levels[rng.integers(len(classes), size=(4, 4))] + rng.integers(40, size=(4, 4, 3))
    Image.fromarray(cells.astype(np.uint8)).resize((SIDE, SIDE), Image.Resampling.NEAREST).save(
        file := io.BytesIO(), "JPEG"
    )
    return file.getvalue()


def write_json(archive: zipfile.ZipFile, name: str, lists: dict[str, Iterable[dict]]) -> None:
    with io.TextIOWrapper(archive.open(f"annotations/{name}.json", "w", force_zip64=True), "utf-8") as file:
        file.write('{"info": {}')
        for key, entries in lists.items():
            file.write(f', "{key}": [')
            file.writelines(", " * bool(place) + json.dumps(entry) for place, entry in enumerate(entries))
            file.write("]")
        file.write("}")


def write_split(server: Path, annotations: zipfile.ZipFile, split: str, scale: float) -> None:
    images, objects = (max(20, round(scale * count)) for count in COUNTS[split])
    rng, first = np.random.default_rng(images), 10**6 * (split == "val2017")
    shown = rng.integers(CLASSES, size=(images, 3))
    listed = [
        {"id": first + n, "file_name": f"{first + n:012d}.jpg", "width": SIDE, "height": SIDE, "coco_url": "x" * 60}
        for n in range(images)
    ]
    with zipfile.ZipFile(server / f"{split}.zip", "w") as archive:
        for image, classes in zip(listed, shown, strict=True):
            archive.writestr(f"{split}/{image['file_name']}", picture(classes, rng))

    def caption(n: int) -> dict:
        said = [*(NAMES[own] for own in shown[n % images]), *(WORDS[w] for w in rng.integers(len(WORDS), size=8))]
        return {"id": n, "image_id": first + n % images, "caption": " ".join(said)}

    def found(n: int) -> dict:
        own = {"id": n, "image_id": first + n % images, "category_id": int(shown[n % images, n // images % 3])}
        return own | {"segmentation": OUTLINE, "bbox": [1.5] * 4, "area": 2.25, "iscrowd": 0}

    captions, categories = range(CAPTIONS_EACH * images), ({"id": n, "name": name} for n, name in enumerate(NAMES))
    write_json(annotations, f"captions_{split}", {"images": listed, "annotations": map(caption, captions)})
    instances = {"images": listed, "annotations": map(found, range(objects)), "categories": categories}
    write_json(annotations, f"instances_{split}", instances)


def write_checkout(folder: Path, url: str, scale: float) -> None:
    (server := folder / "server").mkdir()
    with zipfile.ZipFile(server / "annotations.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as annotations:
        for split in COUNTS:
            write_split(server, annotations, split, scale)
    for part, place in (("vtssl", "vtssl"), ("configs", "vtssl/configs"), ("scripts",) * 2, ("data_prep",) * 2):
        shutil.copytree(ROOT / part, folder / place, dirs_exist_ok=True)
    archives = [[file.name, file.stat().st_size, checksum(file)] for file in sorted(server.iterdir())]
    (folder / "vtssl/workflows/archives.yaml").write_text(
        yaml.dump({"coco-2017": {"server": url, "archives": archives}})
    )

    tokenizer = learn_tokenizer([*NAMES, *WORDS] * 2, 2000)
    bert = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 5}
    resnet = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 128], "depths": [1] * 4, "layer_type": "basic"}
    transformers.set_seed(0)
    with quiet():
        config = transformers.BertConfig(**bert, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id)
        for part in (transformers.BertModel(config), tokenizer):
            part.save_pretrained(folder / "text")
        for part in (transformers.ResNetModel(transformers.ResNetConfig(**resnet)), transformers.ViTImageProcessor()):
            part.save_pretrained(folder / "image")
    preset = yaml.safe_load((file := folder / "vtssl/configs/coco.yaml").read_bytes())
    tiny = {"image": {"name": "image"}, "text": {"name": "text"}, "data": {"image_size": SIDE}}
    for section, own in (tiny | {"head": {"dim": 32}, "train": {"epochs": 1}}).items():
        preset[section] |= own
    file.write_text(yaml.dump(preset))


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(folder: Path) -> Iterator[str]:
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=str(folder))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def run(command: str, folder: Path, kill_when: Callable[[], object] | None = None) -> tuple[float, float, str]:
    """Its seconds, the peak of its processes together in megabytes, and what it printed."""
    env = {"PYTHONPATH": str(folder), "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    env |= {"VTSSL_CACHE": str(folder / "cache"), "HF_HUB_OFFLINE": "1", "NO_PROXY": "127.0.0.1"}
    with tempfile.TemporaryFile("w+") as output:
        started, peak, is_killed = time.perf_counter(), 0.0, False
        process = psutil.Popen(
            command.split(), cwd=folder, env=os.environ | env, stdout=output, stderr=subprocess.STDOUT
        )
        while process.poll() is None:
            with suppress(psutil.Error, OSError, ValueError):  # A process may end at any moment.
                members = [process, *process.children(recursive=True)]
                peak = max(peak, sum(megabytes("VmHWM", f"/proc/{own.pid}/status") for own in members))
                if kill_when and kill_when():
                    for own in members:
                        own.kill()
                    psutil.wait_procs(members[1:], timeout=10)
                    is_killed = process.wait()
            time.sleep(0.1)
        output.seek(0)
        if not (is_killed or process.returncode == 0):
            raise SystemExit(f"{command} failed:\n{output.read()}")
        if kill_when and not is_killed:
            print(f"`{command}` ended before it could be killed.", file=sys.stderr)
        return time.perf_counter() - started, peak, output.read()


def rehearse(folder: Path) -> dict[str, tuple[float, float]]:
    out, (block,) = folder / "runs/coco", re.findall(r"```sh\n(python data_prep/coco.*?)```", read_readme(), re.DOTALL)
    prepare, pretrain, probe, evaluate = (line.partition("#")[0].strip() for line in block.splitlines())

    def is_in_last_stage() -> bool:
        """Some steps after the checkpoint that ends the stage before it."""
        steps = [int(path.name[5:]) for path in out.glob("checkpoints/step-*")]
        return bool(steps) and len(read_rows(out / "metrics.jsonl")) > max(steps) + 2

    def caches() -> set[Path]:
        return set(out.glob("cache/image-*"))

    figures, known = {}, set()
    moments = {
        prepare: (folder / "data/coco/train2017").exists,
        f"{pretrain} --dry-run": None,
        pretrain: is_in_last_stage,
        probe: lambda: caches() - known,
        evaluate: (out / "eval/retrieval.json").exists,
    }
    for command, moment in moments.items():
        known = caches()
        tries = [*([run(command, folder, moment)] if moment else []), run(command, folder)]
        figures[command] = sum(own[0] for own in tries), max(own[1] for own in tries)
        print(f"$ {command}\n{tries[-1][2]}", file=sys.stderr, flush=True)
    return figures


def read_readme() -> str:
    return (ROOT / "README.md").read_text("utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scales", type=float, nargs="+", default=[0.1, 1], help="shares of COCO's size")
    parser.add_argument("--folder", help="where about 3 GB can be written. The default is the temporary folder")
    given, found = parser.parse_args(), []
    for scale in given.scales:
        with tempfile.TemporaryDirectory(dir=given.folder) as name, serving(Path(name, "server")) as url:
            in_fresh_process(write_checkout, Path(name), url, scale)
            found.append(rehearse(Path(name)))
    print(f"| Command | {' | '.join(f'{scale:.1%} of COCO' for scale in given.scales)} | Times as long |")
    print("|---" * (len(found) + 2) + "|")
    for command in found[0]:
        cells = (f"{seconds:.0f} s, {peak / 1000:.1f} GB" for seconds, peak in (own[command] for own in found))
        print(f"| `{command}` | {' | '.join(cells)} | {found[-1][command][0] / found[0][command][0]:.1f} |")


if __name__ == "__main__":
    main()
