import logging

import pytest
from colours import adapt
from photos import manifest

import vtssl
from vtssl.network import languages
from vtssl.network.towers.tokenizer import Tokenizer, learn_tokenizer
from vtssl.storage.runs import Run

ENGLISH = ["a small yellow house beside the river", "three children playing with a brown dog"] * 3


@pytest.mark.parametrize(
    ("captions", "is_read"),
    [
        (ENGLISH, True),
        ([f"{caption} XK-42791B 2024" for caption in ENGLISH], True),
        (["ein kleines gelbes Haus am Fluss", "drei Kinder spielen mit einem braunen Hund"], False),
        (["川のそばの" + "小さな家" * count for count in range(12)], False),
        (["akiec", "bkl", "vasc"], True),
    ],
)
def test_a_vocabulary_reads_its_own_language_whatever_codes_are_in_it(captions, is_read):
    assert languages.reads(Tokenizer(learn_tokenizer(ENGLISH, 500), 512), captions, 0.45) == is_read


@pytest.fixture
def foreign(aligned, deep_siglip, monkeypatch, tmp_path):
    """The preset names a model that cannot read the captions."""
    english, presets = str(aligned("siglip")), vtssl.settings.schema.presets()
    (tmp_path / "adapt.yaml").write_text(
        presets["adapt"].read_text().replace("google/siglip-base-patch16-224", english)
    )
    monkeypatch.setattr("vtssl.settings.schema.presets", lambda: presets | {"adapt": tmp_path / "adapt.yaml"})
    monkeypatch.setattr(languages, "MULTILINGUAL", {english: languages.Multilingual(str(deep_siglip), 0.45)})
    data = manifest(tmp_path / "a.csv", range(20))
    data.write_text(
        data.read_text().replace(
            "picture", "ein kleines gelbes Haus steht am Fluss wo drei Kinder mit einem Hund spielen"
        ),
        encoding="utf-8",
    )
    return {"data.train": data, "train.steps": 1, "train.precision": "fp32"}


def test_the_run_starts_from_a_model_that_reads_the_captions_and_resumes_with_it(
    foreign, deep_siglip, tmp_path, caplog
):
    caplog.set_level(logging.INFO)
    run = vtssl.pretrain(adapt(foreign, tmp_path / "run"))
    assert "seem to be in another language" in caplog.text
    vtssl.pretrain(adapt(foreign, run, {"train.steps": 2}))
    assert (Run(run).read_config().init, Run(run).model_step()) == (str(deep_siglip), 2)
    assert vtssl.load(run).image_tower.resize.size == 28


def test_a_model_that_the_user_named_stays_with_a_warning(foreign, aligned, tmp_path, caplog):
    run = vtssl.pretrain(adapt(foreign, tmp_path / "run", {"init": aligned("siglip")}))
    assert Run(run).read_config().init == str(aligned("siglip"))
    assert "would probably do better" in caplog.text
