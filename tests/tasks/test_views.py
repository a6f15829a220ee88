"""Views, and the pairs that are made of them."""

import math

import pytest
import torch
from crashing import crash
from launching import PRETRAIN, run_ranks
from stepping import OBJECTIVES
from support import assert_same_weights, column, serving, settings_file, tiny_views
from torchvision.transforms.v2 import functional as reference

import vtssl
from vtssl.data.sampling.samplers import ClassSampler
from vtssl.data.sources.splits import Splits
from vtssl.network.starting import starting_model
from vtssl.runtime.distributed import ALONE
from vtssl.settings.sections import NO_AUGMENTATION, Augment, Data, Views
from vtssl.tasks.augmentation import resized, transform, views
from vtssl.tasks.augmentation.views import DRAWS, ViewAugmentation, ViewInputs
from vtssl.tasks.base import task_of
from vtssl.training.pipeline import BatchPipeline
from vtssl.workflows.prepare import pack_shards

EVERYTHING = Views(rotation=20, shift=0.1, hue=0.2, jitter_share=0.8, grey_share=0.2, blur_share=0.5)
MIXED = {"objective.forward": 0.01, "objective.inverse": 0.1, "head.kind": "mlp", "head.dim": 8, "train.steps": 10}


def sources(rows, side=16, alike=False):
    rng = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (1 if alike else rows, 3, side, side), dtype=torch.uint8, generator=rng)
    return ViewInputs(pixels.expand(rows, -1, -1, -1), torch.rand(rows, DRAWS, generator=rng))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (views.brightness, lambda x, a: reference.adjust_brightness(x, 1 + a)),
        (views.contrast, lambda x, a: reference.adjust_contrast(x, 1 + a)),
        (views.saturation, lambda x, a: reference.adjust_saturation(x, 1 + a)),
        (views.hue, reference.adjust_hue),
        (lambda x, a: views.blur(x, 4 * a.abs()), lambda x, a: reference.gaussian_blur(x, [13, 13], [4 * abs(a)])),
    ],
)
def test_each_row_changes_as_torchvision_changes_it_alone(ours, theirs):
    x, amounts = sources(4).pixels / 255, [-0.4, -0.1, 0.2, 0.5]
    x[:, :, 0] = 0.3  # Grey has no hue.
    expected = torch.stack([theirs(image, amount) for image, amount in zip(x, amounts, strict=True)])
    torch.testing.assert_close(ours(x, torch.tensor(amounts).view(4, 1, 1, 1)).clamp(0, 1), expected, atol=1e-4, rtol=0)


def test_with_nothing_asked_a_view_is_the_image():
    given = sources(3)
    assert torch.equal(ViewAugmentation(NO_AUGMENTATION, Views(source_size=16), 16)(given), given.pixels)
    halved = torch.nn.functional.avg_pool2d(given.pixels.float(), 2)
    assert (ViewAugmentation(NO_AUGMENTATION, Views(), 8)(given) - halved).abs().max() <= 0.5


def test_a_crop_a_mirror_and_a_turn_land_where_they_should():
    pixels, whole = sources(1).pixels, [0.0, 0.5, 0, 0, 1, 0.5, 0.5, 0.5]

    def view(draws, augment, **views):
        return ViewAugmentation(augment, Views(16, **views), 16)(ViewInputs(pixels, torch.tensor([draws + [0.5] * 12])))

    assert torch.equal(view([*whole[:4], 0, *whole[5:]], Augment()), pixels.flip(3))
    assert torch.equal(view([*whole[:5], 1, *whole[6:]], Augment(), rotation=90), pixels.rot90(1, (2, 3)))
    assert torch.equal(view([*whole[:6], 1, 0.5], Augment(), shift=0.25)[..., :12], pixels[..., 4:])
    top_right = ViewInputs(pixels, torch.tensor([[1, 0.5, 1, 0, *whole[4:]] + [0.5] * 12]))
    assert torch.equal(ViewAugmentation(Augment(min_crop=0.25), Views(8), 8)(top_right), pixels[..., :8, 8:])


def test_each_row_has_its_own_view_whatever_its_batch():
    make, given = ViewAugmentation(Augment(color_jitter=0.4), EVERYTHING, 8), sources(400, alike=True)
    views = make(given)
    assert len(views.unique(dim=0)) == 400
    assert (views[:, 0] == views[:, 1]).flatten(1).all(dim=1).float().mean() == pytest.approx(0.2, abs=0.05)
    alone = torch.cat([make(ViewInputs(given.pixels[:1], draws[None])) for draws in given.draws[:20]])
    torch.testing.assert_close(alone, views[:20], rtol=0, atol=1)


def test_an_epoch_shows_each_class_once_as_two_of_its_images(drawings):
    sampler = ClassSampler(Splits(Data(root=str(drawings))).train, 6, seed=0)
    plans = zip(range(90), sampler.plans(0, range(6)), strict=False)
    draws = [next(sampler.candidates(plan, slot)) for _, plan in plans for slot in range(6)]
    assert {len({sample.labels[0] for sample in draws[start : start + 18]}) for start in range(0, 540, 18)} == {18}
    assert all(
        d.image != d.other and d.image.name.startswith(*d.labels) and d.other.name.startswith(*d.labels) for d in draws
    )
    assert len({sample.image for sample in draws}) > 0.9 * 18 * 7


@pytest.mark.parametrize(
    ("pairs", "same", "epoch"), [("same_class", 0, 18), ("same_drawing", 1, 18), ("two_views", 1, 126)]
)
def test_the_signal_is_what_data_pairs_says(drawings, tmp_path, pairs, same, epoch):
    plain = {"augment.min_crop": 1, "views.rotation": 0, "views.shift": 0, "objective.inverse": 1}
    run = vtssl.pretrain(tiny_views(drawings, tmp_path, plain | {"data.pairs": pairs}))
    assert (max(column(run, "inverse")) < 1e-9) == same
    assert column(run, "epoch")[0] == pytest.approx(8 / epoch, abs=1e-3)


def test_small_data_is_decoded_once_and_gives_the_batches_of_large_data(drawings, monkeypatch):
    config, decode, decoded = tiny_views(drawings, "unused"), transform.decode, []
    monkeypatch.setattr(transform, "decode", lambda *given: decoded.append(1) or decode(*given))

    def batches():
        sampler = ClassSampler(Splits(config.data, config.task.needs).train, 8, seed=0)
        return list(BatchPipeline(task_of(config), sampler, starting_model(config), {}, ALONE).batches(range(20)))

    held = batches()
    assert len(decoded) == 18 * 7
    monkeypatch.setattr(resized, "MOST_BYTES", 0)
    torch.testing.assert_close(batches(), held, rtol=0, atol=0)
    assert len(decoded) == 18 * 7 + 20 * 16


@pytest.mark.parametrize("changes", [{"train.optimizer": "lars"}, *OBJECTIVES.values()], ids=["lars", *OBJECTIVES])
@pytest.mark.slow
def test_a_resumed_run_ends_bit_for_bit_as_the_unbroken_one(drawings, tmp_path, changes):
    if changes.get("objective.bound") == "sigmoid":
        changes = changes | {"objective.negatives": "both_ways"}
    changes = MIXED | changes | {"train.checkpoint_every": 3, "train.micro_batch_size": 4}
    crash(tiny_views(drawings, tmp_path / "run", changes), at=7)
    assert_same_weights(*(vtssl.pretrain(tiny_views(drawings, tmp_path / name, changes)) for name in ("run", "whole")))


@pytest.mark.slow
def test_two_processes_with_workers_log_the_losses_of_one(drawings, tmp_path):
    changes = MIXED | {"image.frozen_batch_norm": True, "train.batch_size": 7}
    config = settings_file(tiny_views(drawings, tmp_path / "two", changes), tmp_path / "tiny.yaml")
    run_ranks(2, PRETRAIN, "--config", config, "--train.micro_batch_size", 2, "--data.workers", 1)
    alone = vtssl.pretrain(tiny_views(drawings, tmp_path / "one", changes))
    for name in ("contrastive", "forward", "inverse"):
        assert column(tmp_path / "two", name) == pytest.approx(column(alone, name), rel=1e-4, abs=1e-4)


@pytest.mark.slow
def test_unlabelled_images_train_from_a_folder_or_a_stream(own_scenes, tmp_path, command):
    folder, small = own_scenes / "train2017", ["--image.name", "test_resnet", "--data.image_size", 32]
    small += ["--config", "simclr", "--train.batch_size", 8, "--train.steps", 2]
    assert "Warning" not in command("check-data", "--config", "simclr", "--data.train", folder).err
    min(folder.iterdir()).write_bytes(b"broken")
    assert command("pretrain", *small, "--data.train", folder, "--train.steps", 9).code == 0
    assert "no labels" in command("evaluate", "runs/simclr").err
    model = vtssl.load(tmp_path / "runs/simclr")
    assert model.encode_images(max(folder.iterdir()), projected=True).shape == (1, 128)
    with pytest.raises(vtssl.Error, match="no text tower"):
        model.encode_texts(["a star"])
    pack_shards(Data(train=str(folder), val_share=0), tmp_path / "shards", 30)
    with serving(tmp_path / "shards") as server:
        done = command("pretrain", *small, "--data.train", f"{server.url}/shards.json", "--out", "streamed")
    assert (done.code, "72 an epoch" in done.err) == (0, True)
    assert math.isfinite(column(tmp_path / "streamed", "loss")[-1])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config", "simclr"], "Set --data.train"),
        (["--config", "cifar10"], "vtssl prepare cifar10"),
        (["--config", "omniglot"], "vtssl prepare omniglot"),
        (["--views.hue", 0.1], "do not go with captions"),
        (["--views.hue", 0.1], "do not go with captions"),
        (["--image.small_stem"], "no pretrained weights"),
    ],
)
def test_a_mistake_exits_2_with_its_remedy(command, flags, message):
    done = command("pretrain", *flags)
    assert (done.code, message in done.err) == (2, True), done.err
