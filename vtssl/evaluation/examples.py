"""What the report shows of the data. The pictures are kept, so that the report can be written again without it."""

import base64
import io
import math
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from scipy.optimize import linear_sum_assignment
from scipy.spatial.distance import cdist
from sklearn.manifold import TSNE
from torch.nn import functional as F

from vtssl.data.images.decoding import decode
from vtssl.data.records import Records
from vtssl.data.sampling.samplers import rarest_labels
from vtssl.errors import CannotScore
from vtssl.evaluation.base import evaluation
from vtssl.evaluation.captions import Generated, generated
from vtssl.evaluation.context import Context
from vtssl.evaluation.features import Features
from vtssl.evaluation.gallery import RetrievalSet
from vtssl.evaluation.queries import first_caption

QUERIES, RETRIEVED, CAPTIONED = 5, 5, 30
_REFERENCES = 5

_MOST_POINTS, _FEWEST_POINTS = 1000, 8
_TILES_ACROSS, _TILE, _THUMBNAIL = 16, 64, 192


def examples(context: Context, with_searches: bool) -> dict[str, Any]:
    """The content of eval/examples.json. Every process calls this, since it may be the first to need the features."""
    if context.modality != "image":
        return {"map": None, "searches": None}
    features, seed = context.val_features, context.config.seed
    start = context.other_start.gallery if with_searches and context.other_start else None
    found = searches(features.records, context.gallery, start, seed) if with_searches else None
    written = written_captions(generated(context), seed) if evaluation("captions").applies(context) else None
    return {"map": embedding_map(features, seed), "searches": found, "captions": written}


def written_captions(written: Generated, seed: int) -> list[dict[str, Any]]:
    """Images drawn at random, each with the decoder's caption and its own distinct ones."""
    rows = np.random.default_rng(seed).permutation(len(written.records))[:CAPTIONED].tolist()
    return [
        {"name": image.name, "jpeg": _jpeg(_thumbnail(decode(image))), "caption": written.captions[row]}
        | {"references": list(dict.fromkeys(own))[:_REFERENCES]}
        for row, (image, own, _) in ((row, written.records[row]) for row in rows)
    ]


def embedding_map(features: Features, seed: int) -> dict[str, Any] | None:
    """t-SNE of Z_X, as points in the unit square, and as a mosaic of images that keeps their neighbourhoods."""
    records = features.records
    rows = np.random.default_rng(seed).permutation(len(records))[:_MOST_POINTS]
    z = F.normalize(features.z[rows.tolist()]).numpy()
    if len(rows) < _FEWEST_POINTS or z.shape[1] < 2 or not np.ptp(z, axis=0).any():
        return None
    places = TSNE(perplexity=min(30, len(rows) / 4), max_iter=500, random_state=seed).fit_transform(z)
    places = (places - places.min(axis=0)) / np.ptp(places, axis=0).clip(1e-12)
    labels = np.full(len(records), -1)
    with suppress(CannotScore):  # Too many classes to colour by.
        labels = rarest_labels(records.label_matrix(records.classes)) if records.classes else labels
    names = [*records.classes, None]
    points = [
        {"x": round(x, 4), "y": round(y, 4), "name": records.names[row], "label": names[labels[row]]}
        for row, (x, y) in zip(rows, places.tolist(), strict=True)
    ]
    return {"points": points, "mosaic": _mosaic(records, rows, places), "multi_label": records.multi_label}


def searches(records: Records, gallery: RetrievalSet, start: RetrievalSet | None, seed: int) -> dict[str, Any]:
    """Captions drawn at random, the worst, and those that fell most since the `start`, each with what it retrieves."""
    ranks, before = gallery.ranks["text_to_image"], (start or gallery).ranks["text_to_image"]
    # By ratio, since a fall from 1 to 20 matters more than one from 200 to 260.
    fallen = ((ranks + 1).double() / (before + 1)).argsort(descending=True, stable=True)[: int((ranks > before).sum())]
    drawn = torch.randperm(len(ranks), generator=torch.Generator().manual_seed(seed))
    failures = ranks.argsort(descending=True, stable=True)[: int((ranks >= RETRIEVED).sum())]
    pictures: dict[str, Any] = {}

    def picture(image: int) -> str:
        stored, caption = records.image(gallery.rows[image]), first_caption(records, gallery.rows[image])
        pictures[str(image)] = {"name": stored.name, "caption": caption, "jpeg": _jpeg(_thumbnail(decode(stored)))}
        return str(image)

    def search(pair: int) -> dict[str, Any]:
        image, text = gallery.pairs[pair].tolist()
        best = (gallery.images @ gallery.text_features[text]).argsort(descending=True, stable=True)[:RETRIEVED]
        right = gallery.pairs[gallery.pairs[:, 1] == text, 0]
        found = [{"picture": picture(other), "right": other in right} for other in best.tolist()]
        places = {"rank": int(ranks[pair]) + 1} | ({"start_rank": int(before[pair]) + 1} if start else {})
        return {"caption": gallery.texts[text], **places, "own": picture(image), "found": found}

    def of_different_images(order: torch.Tensor) -> list[dict[str, Any]]:
        _, first = np.unique(gallery.pairs[order, 0].numpy(), return_index=True)
        return [search(int(order[place])) for place in np.sort(first)[:QUERIES]]

    shown = {"random": of_different_images(drawn), "worst": of_different_images(failures), "pictures": pictures}
    moved = {"better": int((ranks < before).sum()), "worse": len(fallen), "all": len(ranks)}
    return shown | ({"worse": of_different_images(fallen), "moved": moved} if start else {})


def _mosaic(records: Records, rows: np.ndarray, places: np.ndarray) -> str:
    across = min(_TILES_ACROSS, math.isqrt(len(rows)))
    cells = np.indices((across, across)).reshape(2, -1).T
    mosaic = Image.new("RGB", (across * _TILE,) * 2)
    costs = cdist(places[: len(cells)], (cells + 0.5) / across, "sqeuclidean")
    for point, cell in zip(*linear_sum_assignment(costs), strict=True):
        mosaic.paste(ImageOps.fit(decode(records.image(rows[point])), (_TILE,) * 2), tuple(cells[cell] * _TILE))
    return _jpeg(mosaic)


def _thumbnail(image: Image.Image) -> Image.Image:
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    return image


def _jpeg(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=80, comment=b"")
    return base64.b64encode(file.getvalue()).decode()
