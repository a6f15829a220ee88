"""Data sets in memory. tests/training/test_own_code.py trains on them."""

import os
import pickle
from pathlib import Path

import datasets
import numpy as np
import pytest
from PIL import Image
from support import tiny

import vtssl
from vtssl.data.images.decoding import decode
from vtssl.data.sources.scratch import scratch_file
from vtssl.data.sources.splits import Splits
from vtssl.settings.sections import Data

PIXELS = np.random.default_rng(0).integers(256, size=(24, 6, 5, 3), dtype=np.uint8)
IMAGES = [Image.fromarray(pixels) for pixels in PIXELS]


def rows(images, caption="a thing"):
    return [{"image": image, "caption": f"{caption} {number}"} for number, image in enumerate(images)]


def records(dataset):
    return Splits(Data(val_share=0), datasets={"dataset": dataset}).train


def left_to_train_on(train, val):
    return len(Splits(Data(), datasets={"dataset": rows(train), "val_dataset": rows(val, "other")}).train)


def test_an_image_in_both_data_sets_leaves_the_training_set_whatever_its_captions():
    assert left_to_train_on(IMAGES[:5], IMAGES[3:7]) == 3
    assert left_to_train_on([{"path": "0.bmp", "bytes": b"1"}], [{"path": "0.bmp", "bytes": b"2"}]) == 1


def test_a_hugging_face_transform_gets_pil_images():
    def grey(batch):
        return batch | {"image": [image.convert("L") for image in batch["image"]]}

    image = records(datasets.Dataset.from_list(rows(IMAGES)).with_transform(grey)).image(0)
    assert decode(image).tobytes() == IMAGES[0].convert("L").convert("RGB").tobytes()


def test_arrays_of_bytes_are_images_and_others_are_explained():
    colour, grey = (np.asarray(decode(record.image)) for record in records(rows([PIXELS[0], PIXELS[1, ..., 0]])))
    assert np.array_equal(colour, PIXELS[0]) and np.array_equal(grey[..., 2], PIXELS[1, ..., 0])
    for wrong in (PIXELS[0] / 255, PIXELS[0].transpose(2, 0, 1)):
        with pytest.raises(vtssl.Error, match=r"row 0: .* uint8 and shape \(H, W, 3\)"):
            records(rows([wrong]))


def test_the_copy_of_the_images_lasts_as_long_as_its_records():
    kept = records(rows(IMAGES)).select(np.arange(len(IMAGES)) > 0)
    file = Path(str(kept.image(0).container))
    assert pickle.loads(pickle.dumps(kept.image(0))).read()
    if not (child := os.fork()):
        del kept
        os._exit(0)
    os.waitpid(child, 0)
    assert kept.image(0).read()
    del kept
    assert not file.exists()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_training_and_evaluating_leave_no_copy_of_the_images(workers, tmp_path):
    def copies():
        return set(scratch_file("probe").parents[1].glob("*/*dataset"))

    before, given = copies(), {"dataset": rows(IMAGES[:16]), "val_dataset": rows(IMAGES[16:])}
    run = vtssl.pretrain(tiny(None, tmp_path, {"data.workers": workers}), **given)
    assert copies() <= before
    vtssl.evaluate(run, **given, report=False)
    assert copies() <= before
