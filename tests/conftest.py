import functools
import gc
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import colours
import published
import pytest
from accelerators import DEVICE
from adapting import save_towers
from hypothesis import settings
from playwright.sync_api import sync_playwright
from support import draw_characters, one_tower, stories, tiny

import vtssl
from vtssl.cli import main
from vtssl.data.scenes import draw_scenes

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")

# What a user's machine may lack. A test that is skipped for any other reason fails.
EXPECTED_SKIPS = {
    "needs a GPU",
    "needs two GPUs",
    "needs CUDA",
    "needs float64 on a GPU",
    "this GPU has no fp16",
    "this GPU has no bf16",
    "this device does not report its waits",
    "is about machines whose GPU cannot be used",
    "needs VTSSL_TEST_DATA",
    "needs glibc",
    "needs network namespaces",
    "needs oneDNN",
    "needs Linux",
}
if not os.environ.get("CI"):
    EXPECTED_SKIPS.add("needs Chromium")


def _failing_if_unexpected(report):
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in EXPECTED_SKIPS:
            report.outcome = "failed"
            report.longrepr = f"Skipped, for a reason that tests/conftest.py does not expect here: {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return _failing_if_unexpected((yield))


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    return _failing_if_unexpected((yield))


def pytest_collection_finish():
    # Or every full collection of garbage would visit all that the libraries have imported.
    gc.freeze()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("real_data") or {"masked_run", "two_processes"} & set(item.fixturenames):
            item.add_marker("slow")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and DEVICE is None:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("real_data") and not os.environ.get("VTSSL_TEST_DATA"):
        pytest.skip("needs VTSSL_TEST_DATA")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VTSSL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session", autouse=True)
def on_the_cpu():
    """Most tests compare bits, which a GPU does not promise. So `auto` is the CPU, in other processes too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ACCELERATE_USE_CPU", "1")
        yield


@pytest.fixture(autouse=True)
def on_the_gpu_if_marked(request, monkeypatch):
    if request.node.get_closest_marker("gpu"):
        monkeypatch.delenv("ACCELERATE_USE_CPU")


@pytest.fixture(scope="session")
def real_data():
    return Path(os.environ["VTSSL_TEST_DATA"])


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """72 training and 24 validation images in COCO's layout. Tests that change them take `own_scenes`."""
    root = tmp_path_factory.mktemp("data") / "scenes"
    draw_scenes(root, train=72, val=24)
    return root


@pytest.fixture(scope="session")
def drawings(tmp_path_factory):
    """18 training and 6 test characters in Omniglot's folders, 7 drawings each."""
    root = tmp_path_factory.mktemp("drawings")
    draw_characters(root / "images_background", range(18))
    draw_characters(root / "images_evaluation", range(18, 24))
    return root


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "stories.txt"
    path.write_text("\n\n".join("\n".join(sentences) for _, sentences in stories(200)))
    return path


@pytest.fixture(scope="session")
def labelled_texts(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "animals.csv"
    path.write_text("text,label\n" + "".join(f"{sentences[0]},{animal}\n" for animal, sentences in stories(200)))
    return path


@pytest.fixture(scope="session")
def masked_run(corpus, tmp_path_factory):
    learning = {"train.steps": 400, "objective.mask_share": 0.3, "train.lr": 0.005}
    config = one_tower("mlm", corpus, tmp_path_factory.mktemp("mlm"), learning | {"train.validate_every": 99})
    return vtssl.pretrain(config)


@pytest.fixture
def own_scenes(scenes, tmp_path):
    return Path(shutil.copytree(scenes, tmp_path / "scenes"))


@pytest.fixture(scope="session")
def trained(scenes, tmp_path_factory):
    return vtssl.pretrain(tiny(scenes, tmp_path_factory.mktemp("trained"), {"train.steps": 10}))


@pytest.fixture
def own_run(trained, tmp_path):
    return Path(shutil.copytree(trained, tmp_path / "copy"))


@pytest.fixture
def command(capsys, monkeypatch, tmp_path):
    """Runs `vtssl` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        code = main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return run


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        # No name resolves, so the browser's own services reach nothing either.
        yield playwright.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


def _saved_once(save, tmp_path_factory):
    return functools.cache(lambda kind: save(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(scope="session")
def aligned(tmp_path_factory):
    """Gives the folder of a tiny model, for each kind in `published.ALIGNED`."""
    return _saved_once(published.save_aligned, tmp_path_factory)


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    return _saved_once(published.save_vision_model, tmp_path_factory)


@pytest.fixture(scope="session")
def towers(scenes, tmp_path_factory):
    return save_towers(tmp_path_factory.mktemp("towers"), scenes)


@pytest.fixture(scope="session")
def deep_siglip(aligned, tmp_path_factory):
    return colours.save_siglip(aligned("siglip"), tmp_path_factory.mktemp("deep-siglip"))
