import itertools
from collections import Counter

import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Record, Records
from vtssl.data.sampling.samplers import IndexSampler, Sample
from vtssl.data.sources.splits import Splits
from vtssl.network.towers.resize import Resize
from vtssl.network.towers.tokenizer import Tokenizer, learn_tokenizer
from vtssl.settings.sections import Augment, Data
from vtssl.tasks.augmentation.augment import Augmentation
from vtssl.tasks.captions import CaptionCollator
from vtssl.training.loader import Loader


def numbered(count):
    return Records("numbers", (Record(StoredImage(str(number), ""), ["text"]) for number in range(count)))


def rows(sampler, start, stop):
    return [plan.rows.tolist() for plan in itertools.islice(sampler.plans(start, range(0)), stop - start)]


@given(sizes=st.integers(2, 30).flatmap(lambda n: st.tuples(st.just(n), st.integers(2, n))), seed=st.integers(0, 9))
def test_an_epoch_shows_each_image_once_and_no_batch_holds_one_twice(sizes, seed):
    images, batch_size = sizes
    sampler = IndexSampler(numbered(images), batch_size, seed)
    batches = rows(sampler, 0, images)
    assert all(len(set(batch)) == len(batch) == batch_size for batch in batches)
    epochs = np.array(batches).reshape(-1, images)
    assert (np.sort(epochs) == np.arange(images)).all()
    assert rows(sampler, images // 2, images) == batches[images // 2 :]


def test_the_order_changes_with_the_epoch_and_the_seed():
    first, second = rows(IndexSampler(numbered(20), 20, seed=0), 0, 2)
    assert first != second
    assert first != rows(IndexSampler(numbered(20), 20, seed=1), 0, 1)[0]


def pairs(augment, tokenize=None):
    return CaptionCollator(Augmentation(augment, Resize(16, "bicubic")), tokenize, seed=0, caches={})


def test_epochs_take_an_images_captions_in_turn(scenes):
    image = Splits(Data(root=str(scenes))).train.image(0)
    assert Counter(pairs(Augment()).make(Sample(image, "abc", epoch)).s[0] for epoch in range(6)) == {
        "a": 2,
        "b": 2,
        "c": 2,
    }


def test_several_captions_at_a_time_are_taken_in_turn_too(scenes):
    image, augment = Splits(Data(root=str(scenes))).train.image(0), Augmentation(Augment(), Resize(8, "bilinear"))
    collator = CaptionCollator(augment, list, 0, {}, each=2)
    assert sorted(text for epoch in range(2) for text in collator.make(Sample(image, "abcd", epoch)).s) == list("abcd")
    assert collator.make(Sample(image, "a", 0)).s == ["a", "a"]


def test_an_image_is_not_mirrored_when_its_caption_names_a_side(tmp_path):
    Image.linear_gradient("L").rotate(90).save(tmp_path / "a.png")
    image = StoredImage("a.png", str(tmp_path))

    def looks(caption):
        made = [pairs(Augment(min_crop=1)).make(Sample(image, [caption], 0)).x for _ in range(30)]
        return len(torch.stack(made).unique(dim=0))

    torch.manual_seed(0)
    assert (looks("a bright wall"), looks("dark on the Left")) == (2, 1)


def test_a_batch_is_the_same_for_any_workers_and_any_split(scenes):
    records = Splits(Data(root=str(scenes))).train
    tokenizer = Tokenizer(learn_tokenizer(records.captions, 400), 64)

    def load(slots, workers, steps=range(3, 7)):
        loader = Loader(IndexSampler(records, 16, 0), pairs(Augment(color_jitter=0.3), tokenizer), slots, 0, workers)
        return [batch for batch, _ in loader.batches(steps)]

    before = torch.get_rng_state()
    whole = load(range(16), 0, range(7))[3:]
    assert torch.equal(torch.get_rng_state(), before)
    for batch, head, tail in zip(whole, load(range(5), 0), load(range(5, 16), 2), strict=True):
        assert torch.equal(batch.x, torch.cat([head.x, tail.x]))
        assert torch.equal(batch.keys, torch.cat([head.keys, tail.keys]))
        assert batch.s["attention_mask"][:, -1].any(), "padded beyond the longest caption"


def test_a_large_images_crop_on_whole_pixels_is_the_exact_crop_within_half_a_pixel(monkeypatch):
    colours = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
    image = Image.fromarray(colours).resize((320, 240), Image.Resampling.BILINEAR)

    def crop(seed, whole_pixels):
        torch.manual_seed(seed)
        monkeypatch.setattr("vtssl.tasks.augmentation.augment._FINE_ENOUGH", 200 if whole_pixels else 1000)
        return Augmentation(Augment(), Resize(224, "bicubic"))(image).float()

    for seed in range(5):
        assert 0 < (crop(seed, True) - crop(seed, False)).abs().mean() < 2
