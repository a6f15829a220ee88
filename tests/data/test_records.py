import random

import numpy as np

from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Record, Records


def drawn(rng):
    image = StoredImage(rng.choice("abcé"), rng.choice("xy"))
    return Record(image, rng.choices(["p", "qq", "犬"], k=rng.randint(0, 2)), rng.choices("LMN", k=rng.randint(0, 1)))


def test_merging_and_selecting_give_what_plain_lists_do():
    for rng in map(random.Random, range(200)):
        rows, groups = [drawn(rng) for _ in range(rng.randint(0, 12))], {}
        for image, captions, labels in rows:
            groups.setdefault(image, Record(image, [], [])).captions.extend(captions)
            groups[image].labels.extend(labels)
        merged, expected = Records("", rows, "LMN").merged(), Records("", groups.values(), "LMN")
        assert (list(merged), merged.multi_label) == (list(expected), expected.multi_label)
        keep = np.array([rng.random() < 0.5 for _ in groups], dtype=bool)
        assert list(merged.select(keep)) == [record for record, kept in zip(expected, keep, strict=True) if kept]
