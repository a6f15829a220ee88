"""The demo's data: coloured shapes on a varied background, drawn into COCO's layout.

A scene's shapes are its labels, its colours are in the captions too, and its positions and background are
in the image alone. annotations/scenes_*.json records all of them.
"""

import math
import random
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from vtssl.console import track
from vtssl.data.records import Records
from vtssl.formats.files import new_folder, read_versioned, write_json, write_versioned
from vtssl.settings.sections import Data

SIZE = 48
SHAPES = {
    "circle": ("circle", "disc"),
    "ring": ("ring", "hoop"),
    "square": ("square", "box"),
    "diamond": ("diamond", "rhombus"),
    "triangle": ("triangle", "wedge"),
    "cross": ("cross", "plus sign"),
    "star": ("star", "starfish"),
    "bar": ("bar", "stripe"),
}
COLOURS = {
    "red": (240, 50, 50),
    "green": (50, 220, 70),
    "blue": (80, 130, 255),
    "yellow": (250, 230, 50),
    "pink": (250, 120, 230),
    "white": (245, 245, 245),
}
_SENTENCES = (
    "{}",
    "a picture of {}",
    "there is {}",
    "a scene with {}",
    "{} on a dark background",
    "we see {}",
)
_OVERSAMPLING = 3
_CAPTIONS = 3

Scene = dict[str, Any]


def draw_scenes(root: Path, train: int, val: int) -> None:
    """Generates the data set, which is the same every time. `root` appears only when it is complete."""
    with new_folder(root) as partial:
        for split, ids in (("train2017", range(train)), ("val2017", range(train, train + val))):
            (partial / split).mkdir()
            scenes = [_invent(image_id) for image_id in ids]
            for scene in track(scenes, "Drawing scenes", len(scenes)):
                _paint(scene).save(partial / split / scene["file_name"])
            _annotate(partial / "annotations", split, scenes)


def read_parts(data: Data, records: Records) -> dict[str, np.ndarray]:
    """For each known part of a scene, such as its colours, a matrix with a row for each record."""
    files = Path(data.root, "annotations").glob("scenes_*.json") if data.root and not data.val else ()
    known = {scene["file_name"]: scene for file in files for scene in read_versioned(file)["scenes"]}
    names = [Path(name).name for name in records.names]
    if not known.keys() >= set(names):
        return {}
    return {part: np.array([read(known[name]) for name in names], dtype=float) for part, read in _PARTS.items()}


def _present(scene: Scene, kinds: Iterable[Any], kind_of: Callable[[Scene], Any]) -> list[bool]:
    return [kind in map(kind_of, scene["objects"]) for kind in kinds]


_PARTS: dict[str, Callable[[Scene], list[Any]]] = {
    "shapes": lambda scene: _present(scene, SHAPES, lambda item: item["shape"]),
    "colours": lambda scene: _present(scene, COLOURS, lambda item: item["colour"]),
    "background": lambda scene: [*scene["background"]["top"], *scene["background"]["bottom"]],
    # Which quarters of the image hold a shape.
    "positions": lambda scene: _present(
        scene, range(4), lambda item: 2 * (item["x"] > SIZE / 2) + (item["y"] > SIZE / 2)
    ),
}


def _invent(image_id: int) -> Scene:
    rng = random.Random(image_id)
    count = rng.randint(1, 3)
    objects = []
    # One shape to a quarter of the image, so that none hides another.
    for shape, quarter in zip(rng.sample(list(SHAPES), count), rng.sample(range(4), count), strict=True):
        radius = rng.uniform(7, 10)
        x, y = (SIZE / 2 * half + rng.uniform(radius, SIZE / 2 - radius) for half in divmod(quarter, 2))
        objects.append({"shape": shape, "colour": rng.choice(list(COLOURS)), "x": x, "y": y, "radius": radius})
    return {
        "image_id": image_id,
        "file_name": f"{image_id:012d}.png",
        "objects": objects,
        "background": {edge: [rng.randrange(120) for _ in "rgb"] for edge in ("top", "bottom")},
        "captions": [_caption(objects, rng) for _ in range(_CAPTIONS)],
    }


def _caption(objects: list[Scene], rng: random.Random) -> str:
    *first, last = (
        f"a {item['colour']} {rng.choice(SHAPES[item['shape']])}" for item in rng.sample(objects, len(objects))
    )
    link = rng.choice(("and", "beside", "near"))
    return rng.choice(_SENTENCES).format(f"{', '.join(first)} {link} {last}" if first else last)


def _paint(scene: Scene) -> Image.Image:
    side = SIZE * _OVERSAMPLING
    column = np.linspace(scene["background"]["top"], scene["background"]["bottom"], side).astype(np.uint8)
    image = Image.fromarray(column[:, None].repeat(side, axis=1))
    pen = ImageDraw.Draw(image)
    for item in scene["objects"]:
        x, y, radius = (item[key] * _OVERSAMPLING for key in ("x", "y", "radius"))
        colour = COLOURS[item["colour"]]
        if item["shape"] in ("circle", "ring"):
            fill = colour if item["shape"] == "circle" else None
            pen.ellipse((x - radius, y - radius, x + radius, y + radius), fill, colour, round(radius / 3))
        for corners in _POLYGONS.get(item["shape"], ()):
            pen.polygon([(x + radius * across, y + radius * down) for across, down in corners], colour)
    return image.reduce(_OVERSAMPLING)


def _rectangle(across: float, down: float) -> list[tuple[float, float]]:
    return [(-across, -down), (across, -down), (across, down), (-across, down)]


def _around(radii: list[float]) -> list[tuple[float, float]]:
    turn = math.tau / len(radii)
    return [(radius * math.sin(turn * i), -radius * math.cos(turn * i)) for i, radius in enumerate(radii)]


_POLYGONS: dict[str, list[list[tuple[float, float]]]] = {
    "square": [_rectangle(0.8, 0.8)],
    "diamond": [_around([1, 0.8] * 2)],
    "triangle": [[(0, -0.9), (1, 0.9), (-1, 0.9)]],
    "cross": [_rectangle(1, 0.3), _rectangle(0.3, 1)],
    "star": [_around([1, 0.42] * 5)],
    "bar": [_rectangle(1, 0.3)],
}


def _annotate(folder: Path, split: str, scenes: list[Scene]) -> None:
    images = [{"id": s["image_id"], "file_name": s["file_name"], "width": SIZE, "height": SIZE} for s in scenes]
    category_ids = {name: number for number, name in enumerate(SHAPES, start=1)}
    captions = [{"image_id": s["image_id"], "caption": caption} for s in scenes for caption in s["captions"]]
    objects = [
        {
            "image_id": s["image_id"],
            "category_id": category_ids[o["shape"]],
            "bbox": [o["x"] - o["radius"], o["y"] - o["radius"], 2 * o["radius"], 2 * o["radius"]],
        }
        for s in scenes
        for o in s["objects"]
    ]
    categories = {"categories": [{"id": number, "name": name} for name, number in category_ids.items()]}
    for kind, entries, more in (("captions", captions, {}), ("instances", objects, categories)):
        numbered = [{"id": number, **entry} for number, entry in enumerate(entries)]
        write_json(folder / f"{kind}_{split}.json", {"images": images, "annotations": numbered, **more})
    write_versioned(folder / f"scenes_{split}.json", {"scenes": scenes})
