import shutil

import pytest
from support import one_tower

import vtssl
from vtssl.inference import gallery


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("VTSSL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def photos(scenes, tmp_path):
    """Six images in folders that make sense neither as splits nor as classes."""
    names = ["top.jpg", "train/a.jpg", "val/b b.jpg", "test/c.JPG", "été 2024/東京.jpg", "été 2024/deep/<i>&.jpg"]
    for name, source in zip(names, sorted((scenes / "val2017").iterdir()), strict=False):
        (tmp_path / "my photos" / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(source, tmp_path / "my photos" / name)
    return tmp_path / "my photos"


@pytest.fixture
def files(photos):
    return sorted(str(path) for path in photos.rglob("*") if path.is_file())


@pytest.fixture
def model(trained):
    return vtssl.load(trained)


@pytest.fixture
def encoded(monkeypatch):
    """The images that have been sent to be encoded."""
    seen, real = [], gallery.extract

    def watched(encoder, images, *rest):
        return real(encoder, (seen.append(image) or image for image in images), *rest)

    monkeypatch.setattr(gallery, "extract", watched)
    return seen


@pytest.fixture(scope="session")
def fine_tuned(scenes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("fine-tuned")
    rows = [f"{path},{'ab'[n % 2]}\n" for n, path in enumerate(sorted((scenes / "val2017").iterdir()))]
    (folder / "labels.csv").write_text("image,label\n" + "".join(rows))
    return vtssl.pretrain(one_tower("finetune", folder / "labels.csv", folder / "run"))
