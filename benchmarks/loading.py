"""Images a second from one loader worker, on full-size JPEGs, each library with its default augmentation."""

import time
from collections.abc import Iterable
from pathlib import Path

import open_clip
from open_clip_train.data import CsvDataset
from torch.utils.data import DataLoader
from trainers import Task

from vtssl import Config
from vtssl.data.sampling.samplers import IndexSampler
from vtssl.data.sources.splits import Splits
from vtssl.network.towers.resize import Resize
from vtssl.network.towers.text import TextTower
from vtssl.settings.sections import Augment, Data, Text
from vtssl.tasks.augmentation.augment import Augmentation
from vtssl.tasks.captions import CaptionCollator
from vtssl.training.loader import Loader

_BATCHES = 30


def open_clip_rate(task: Task, manifest: Path) -> float:
    transform = open_clip.image_transform(224, is_train=True)
    tokenizer = open_clip.tokenizer.HFTokenizer(task.towers.text)
    rows = CsvDataset(manifest, transform, "filepath", "title", sep=",", tokenizer=tokenizer)
    return _rate(DataLoader(rows, task.batch, shuffle=True, num_workers=1), task.batch)


def vtssl_rate(task: Task, manifest: Path, reduced_decoding: bool = True) -> float:
    sampler = IndexSampler(Splits(Data(train=str(manifest), val_share=0)).train, task.batch, seed=0)
    augmentation = Augmentation(Augment(), Resize(224, "bicubic"), reduced_decoding)
    pairs = CaptionCollator(
        augmentation, TextTower.build_tokenizer(Config(text=Text(name=task.towers.text)), []), seed=0, caches={}
    )
    return _rate(Loader(sampler, pairs, range(task.batch), 0, workers=1).batches(range(_BATCHES)), task.batch)


def _rate(batches: Iterable, batch: int) -> float:
    ends = [time.perf_counter() for _ in zip(range(_BATCHES), batches, strict=False)]
    return batch * (len(ends) - 1) / (ends[-1] - ends[0])
