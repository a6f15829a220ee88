"""Omniglot and CIFAR-10: their files, and the paper's recipes for them."""

import hashlib
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from support import serving, tiny_views

import vtssl
from vtssl.data.images.decoding import decode
from vtssl.data.sources.download import Archive
from vtssl.data.sources.splits import Splits
from vtssl.evaluation.shots import Shots
from vtssl.network.starting import starting_model
from vtssl.settings.sections import Data
from vtssl.training.optimizer import learning_rate
from vtssl.workflows import prepare

ROWS = np.random.default_rng(0).integers(256, size=(30, 3073), dtype=np.uint8)
ROWS[:, 0] = np.arange(30) % 3


@pytest.fixture
def cifar(tmp_path):
    (folder := tmp_path / "cifar/cifar-10-batches-bin").mkdir(parents=True)
    for name, rows in zip(("data_batch_1", "data_batch_2", "test_batch"), np.split(ROWS, 3), strict=True):
        rows.tofile(folder / f"{name}.bin")
    (folder / "batches.meta.txt").write_text("airplane\nautomobile\nbird\n\n")
    return folder


def contents(root):
    splits = Splits(Data(root=str(root)))
    return [[(image.name, image.read(), labels) for image, _, labels in part] for part in (splits.train, splits.val)]


def test_cifar_rows_become_their_pixels_and_labels(cifar):
    splits = Splits(Data(root=str(cifar.parent)))
    for record, row in zip([*splits.train, *splits.val], ROWS, strict=True):
        assert record.labels == [["airplane", "automobile", "bird"][row[0]]]
        np.testing.assert_array_equal(np.asarray(decode(record.image)).transpose(2, 0, 1).flatten(), row[1:])
    assert (len(splits.train), contents(cifar)) == (20, contents(cifar.parent))


@pytest.mark.parametrize("content", [b"", ROWS.tobytes()[:-1], b"\xff" * 3073])
def test_a_damaged_cifar_file_is_named(cifar, content):
    (cifar / "data_batch_2.bin").write_bytes(content)
    with pytest.raises(vtssl.Error, match=r"data_batch_2\.bin is cut"):
        contents(cifar)


def test_omniglots_zips_read_as_their_folders_do(drawings, tmp_path):
    for name in ("images_background", "images_evaluation"):
        archive = Path(shutil.make_archive(tmp_path / name, "zip", drawings, name))
    assert contents(tmp_path) == contents(drawings)
    assert len(Splits(Data(root=str(tmp_path))).train.classes) == 18
    archive.write_bytes(archive.read_bytes()[:-100])
    with pytest.raises(vtssl.Error, match=r"images_evaluation\.zip is damaged"):
        contents(tmp_path)


def test_both_download_into_what_their_presets_read(cifar, drawings, tmp_path, command, monkeypatch):
    (served := tmp_path / "served").mkdir()
    with tarfile.open(served / "cifar-10-binary.tar.gz", "w:gz") as tar:
        tar.add(cifar, cifar.name)
    for name in ("images_background", "images_evaluation"):
        shutil.make_archive(served / name, "zip", drawings, name)
    for name, source in {"cifar10": cifar, "omniglot": drawings}.items():
        bodies = {url: (served / url).read_bytes() for url, _, _ in prepare.DATA_SETS[name]["archives"]}
        archives = [Archive(url, len(body), hashlib.sha256(body).hexdigest()) for url, body in bodies.items()]
        monkeypatch.setitem(prepare.DATA_SETS[name], "archives", archives)
        with serving(served) as server:
            assert command("prepare", name, "--mirror", server.url).code == 0
        assert contents(vtssl.Config.load(name).data.root) == contents(source)


def test_five_shots_are_the_first_five_drawings_of_each_test_character(drawings, tmp_path):
    # Long enough for the features to differ by more than rounding.
    run = vtssl.pretrain(tiny_views(drawings, tmp_path, {"train.steps": 30}))
    results = vtssl.evaluate(run)
    files = sorted((drawings / "images_evaluation").rglob("*.png"))
    z = vtssl.load(run).encode_images(files).view(6, 7, -1)
    nearest = (z[:, 5:] @ z[:, :5].flatten(0, 1).T).argmax(dim=2) // 5
    assert list(results) == ["neighbours", "linear"]
    assert (results["neighbours"]["images"], results["neighbours"]["train_images"]) == (12, 30)
    assert results["neighbours"]["top1"] == pytest.approx((nearest == torch.arange(6)[:, None]).float().mean().item())
    assert "text tower" not in (run / "report.html").read_text()
    with pytest.raises(vtssl.Error, match=r"more than probe\.shots"):
        vtssl.evaluate(run, {"probe.shots": 7})


def test_tuning_holds_out_whole_training_characters_and_leaves_the_test_set_alone(drawings):
    splits = Splits(tiny_views(drawings, "unused", {"data.val_share": 0.3}).data)
    train, val = ({record.labels[0] for record in part} for part in (splits.train, splits.val))
    assert (len(train), len(val), len(splits.val)) == (12, 6, 6 * 7)
    assert train | val == set(Splits(Data(root=str(drawings))).train.classes)


def shapes(module, kind, x):
    seen = []
    for layer in (layer for layer in module.modules() if isinstance(layer, kind)):
        layer.register_forward_hook(lambda _, inputs, output: seen.append(tuple(output.shape[1:3])))
    return module(x), seen


def test_the_omniglot_network_and_its_decoder_are_the_papers():
    model = starting_model(vtssl.Config.load("omniglot", {"objective.forward": 1}), [])
    pixels = model.preprocess([Image.new("1", (105, 105), paper) for paper in (1, 0)])
    assert (pixels.shape, pixels[0].max(), pixels[1].min()) == ((2, 1, 28, 28), 0, 1)
    z, seen = shapes(model.image_tower, torch.nn.Conv2d, pixels)
    assert seen == [(128, 28), (128, 28), (128, 14), (128, 7)]
    assert model.image_tower.backbone.linear.weight.shape == (1024, 1152)
    assert z.norm(dim=1).tolist() == pytest.approx([1, 1])
    decoded, seen = shapes(model.decoder, torch.nn.ConvTranspose2d, z)
    assert (seen, decoded.shape) == ([(128, 7), (128, 14), (128, 28)], pixels.shape)


def test_the_cifar10_recipe_is_the_papers():
    config = vtssl.Config.load("cifar10")
    model, train, objective, views = starting_model(config, []), config.train, config.objective, config.views
    # The count that is known for ResNet-18 with this stem, without its classifier.
    assert sum(parameter.numel() for parameter in model.image_tower.parameters()) == 11_168_832
    z, seen = shapes(model.image_tower, torch.nn.Conv2d, model.image_tower.example())
    assert (seen[:2], seen[-1], model.head(z).shape) == ([(64, 32)] * 2, (512, 4), (2, 128))
    # In steps of one epoch: ten of warm-up to batch/256, then half of that halfway down the cosine.
    rates = [learning_rate(epoch, train.epochs, train) for epoch in (0, 4, 9, 10, 505, 999)]
    assert rates == pytest.approx([0.2, 1, 2, 2, 1, 0], abs=1e-4)
    assert (train.optimizer, train.batch_size, train.weight_decay, train.clip_norm) == ("lars", 512, 1e-6, None)
    assert (objective.contrastive, objective.negatives, objective.temperature) == (2, "both_views", 0.5)
    assert (objective.inverse * 512, objective.inverse_normalize) == (pytest.approx(0.03), False)
    assert (config.augment.color_jitter, views.hue, views.grey_share, views.blur_share) == (
        0.8 * 0.5,
        0.2 * 0.5,
        0.2,
        0,
    )


@pytest.mark.real_data
def test_the_real_files_have_their_published_counts(real_data):
    omniglot, cifar = (Splits(Data(root=str(real_data / name))) for name in ("omniglot", "cifar10-mini"))
    shots = Shots(omniglot.val, 5)
    assert (len(omniglot.train.classes), len(omniglot.train)) == (964, 964 * 20)
    assert (len(shots.train), len(shots.val)) == (659 * 5, 659 * 15)
    assert [record.labels[0] for record, _ in zip(cifar.train, range(3), strict=False)] == ["frog", "truck", "truck"]
