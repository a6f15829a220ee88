"""Whether two images are one picture that was resized or saved again. Sketches find candidates, and pixels decide."""

import numpy as np
from PIL import Image, ImageChops, ImageFilter
from scipy.spatial import KDTree

from vtssl.data.images.decoding import ImageInput, MinimumSize, decode

# A sketch is an image's brightness at 16 by 16 pixels, and its two colour channels at 4 by 4. Runs store them.
_SIDE, _COLOUR_SIDE = 16, 4
SKETCH = _SIDE**2 + 2 * _COLOUR_SIDE**2
_DECODED = MinimumSize(512**2, 512)

# Of 255: how far saving again moves a value of a sketch, and the mean of 16 of them.
_MOVED, _MEAN_MOVED = 7, 3
# An image with so many lookalikes is of a series, such as pages or a still camera's frames. Comparing all would be
# quadratic, so it has none.
_CROWD = 32
_QUERIES_AT_ONCE = 4096
_LONGEST = 2048


def sketch(image: ImageInput) -> bytes:
    small = decode(image, _DECODED).resize((_SIDE, _SIDE), Image.Resampling.BILINEAR, reducing_gap=8)
    brightness, *colours = small.convert("YCbCr").split()
    return brightness.tobytes() + b"".join(colour.reduce(_SIDE // _COLOUR_SIDE).tobytes() for colour in colours)


def lookalikes(queries: np.ndarray, sketches: np.ndarray) -> np.ndarray:
    """(pairs, 2): a query, and a row of `sketches` that may be the same picture. Each query's nearest come first."""
    means = _means(sketches)
    _, same, counts = np.unique(means.view("V16").ravel(), return_inverse=True, return_counts=True)
    rows = np.flatnonzero((counts[same] <= _CROWD) & sketches.any(axis=1))
    tree, pairs = KDTree(means[rows]), [np.empty((0, 2), np.int64)]
    for start in range(0, len(queries) if len(rows) else 0, _QUERIES_AT_ONCE):
        block = queries[start : start + _QUERIES_AT_ONCE]
        found = tree.query(_means(block), _CROWD + 1, p=np.inf, distance_upper_bound=_MEAN_MOVED + 0.5)[1]
        query, place = np.nonzero(found < len(rows))
        other = rows[found[query, place]]
        moved = np.abs(block[query].astype(np.int16) - sketches[other])
        is_near = moved.max(axis=1) <= _MOVED
        is_near &= np.bincount(query[is_near], minlength=len(block))[query] <= _CROWD
        order = np.lexsort((moved.sum(axis=1), query))
        pairs.append(np.column_stack([start + query, other])[order[is_near[order]]])
    return np.concatenate(pairs)


def has_detail(sketches: np.ndarray) -> np.ndarray:
    """A mask of the sketches that say enough to know a picture by, unlike that of a white page or an even forest."""
    brightness = sketches[:, : _SIDE**2]
    blocks = np.array_split(brightness, len(brightness) // _QUERIES_AT_ONCE + 1)
    return np.concatenate([block.std(axis=1) for block in blocks]) > 2 * _MOVED


def are_twins(first: ImageInput, second: ImageInput) -> bool:
    """Saving again leaves small errors wherever there is detail. Another picture differs a lot in some place."""
    images = [decode(image, MinimumSize(_LONGEST**2, _LONGEST)) for image in (first, second)]
    width, height = (min(_LONGEST, *sides) for sides in zip(*(image.size for image in images), strict=True))
    images = [image.resize((width, height), Image.Resampling.BICUBIC) for image in images]
    if ImageChops.difference(*images).getbbox() is None:
        return True
    planes = [image.convert("YCbCr").split() for image in images]
    fine = [brightness.filter(ImageFilter.BoxBlur(1)) for brightness, *_ in planes]
    errors = np.cumsum(ImageChops.difference(*fine).histogram())
    usual, peak = errors.searchsorted([0.9 * errors[-1], errors[-1]])
    coarse = [[np.asarray(plane.filter(ImageFilter.BoxBlur(4)), np.int16) for plane in own] for own in planes]
    if peak > 12 + 3 * min(usual, 12) or np.abs(np.subtract(coarse[0][1:], coarse[1][1:])).max() > 24:
        return False
    # Plain images have small errors whatever they show, so their details must agree too.
    x, y = (np.asarray(own, np.float32) - blurred[0] for own, blurred in zip(fine, coarse, strict=True))
    return bool((x * y).sum() > 0.9 * np.sqrt((x * x).sum() * (y * y).sum()))


def _means(sketches: np.ndarray) -> np.ndarray:
    cells = sketches[:, : _SIDE**2].reshape(-1, 4, _SIDE // 4, 4, _SIDE // 4)
    return (cells.sum(axis=(2, 4), dtype=np.uint16) // (_SIDE // 4) ** 2).astype(np.uint8).reshape(-1, 16)
