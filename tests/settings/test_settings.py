import re

import pytest
from write_settings_page import MARK, PAGE, tables

import vtssl
from vtssl.settings.config import SCHEMA
from vtssl.settings.schema import presets


def load(tmp_path, text):
    (tmp_path / "mine.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return vtssl.Config.load(tmp_path / "mine.yaml")


def test_a_file_builds_on_the_preset_that_it_names(tmp_path):
    config = load(tmp_path, "preset: demo\ntrain:\n  lr: 1e-4\ntext:\n  options: {hidden_size: 32}\n")
    assert (config.train.lr, config.train.batch_size, config.resolved().out) == (1e-4, 64, "runs/demo")
    assert config.text.options == vtssl.Config.load("demo").text.options | {"hidden_size": 32}


def test_the_presets_cover_the_papers_four_tower_settings():
    configs = [vtssl.Config.load(name) for name in presets() if name.startswith("coco")]
    assert len({(config.image.pretrained, config.text.pretrained) for config in configs}) == 4


@pytest.mark.parametrize("name", presets())
def test_presets_give_their_length_in_epochs(name):
    assert vtssl.Config.load(name).train.steps is None


@pytest.mark.parametrize(
    "text",
    [
        "train:\r\n  epochs: 3\r\n",
        "train.epochs: 3",
        "---\n# mine\ntrain:\n    epochs: '3'  # few\ndata:\n",
        "train:\n  epochs: 3".encode("utf-8-sig"),
        "train:\n  epochs: 3".encode("utf-16"),
    ],
)
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, text):
    assert load(tmp_path, text) == vtssl.Config.load("coco", {"train.epochs": 3})


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("train:\n  epoch: 3", "no setting train.epoch. Did you mean train.epochs?"),
        ("batch_size: 3", "Did you mean train.batch_size?"),
        ("train:\n  epochs: many", "train.epochs is 'many', but must be a whole number"),
        ("train:\n  epochs: 2.5", "train.epochs is 2.5"),
        ("train:\n  epochs: true", "train.epochs is True"),
        ("train:\n  lr: .nan", "train.lr is nan"),
        ("train:\n  batch_size: 1", "must be at least 2"),
        ("train:\n  precision: fp8", "auto or fp32 or tf32 or fp16 or bf16"),
        ("train:\n  lr: 1\ntrain:\n  epochs: 2", "train appears again on line 3"),
        ("train:\n\tlr: 1", "line 2"),
        ("- seed", "expected settings"),
        ("preset: cocoa", "no preset cocoa"),
        ("text: {vocabulary_size: 1000}", "pretrained weights cannot read"),
        ("seed: !!python/object/apply:os.getpid []", "could not determine a constructor"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    with pytest.raises(vtssl.Error, match=re.escape(message)):
        load(tmp_path, text)


@pytest.mark.parametrize("text", ["2024", "1e3", "yes", "a: b", "[x]", "#1", "é ü"])
def test_a_flag_that_takes_text_keeps_it_as_typed(text):
    assert SCHEMA.check_flag("out", text) == {"out": text}


@pytest.mark.parametrize(("changes", "weight"), [({}, 0.1), ({"image.frozen": True}, 0), ({"text.frozen": True}, 0.1)])
def test_the_inverse_term_is_off_where_the_image_tower_can_discard_nothing(changes, weight):
    assert vtssl.Config.load("coco", changes).resolved().objective.inverse == weight


def test_the_manual_has_every_setting_with_its_default_and_its_help():
    assert PAGE.read_text().partition(MARK)[2] == tables(), "run: python docs/write_settings_page.py"


def test_options_are_a_mapping_as_a_flag_too():
    assert SCHEMA.check_flag("image.options", "{a: [1, 2], b: 1e-3}") == {"image.options": {"a": [1, 2], "b": 0.001}}
    for text in ("depth", "3"):
        with pytest.raises(vtssl.Error, match="must be a mapping"):
            SCHEMA.check_flag("image.options", text)
