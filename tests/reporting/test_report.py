import json
import shutil

import pytest
from manifests import captions_of, dump
from photos import photo
from playwright.sync_api import sync_playwright
from support import tiny

import vtssl

MARKUP = "<b>{{ 7*7 }}</b> & </q><script>document.title='run'</script> <img src=x> $\\frac$"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if program is None:
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        # No name resolves, so the browser's own services reach nothing either.
        yield playwright.chromium.launch(executable_path=program, args=["--host-resolver-rules=MAP * ~NOTFOUND"])


@pytest.fixture(scope="module")
def evaluated(trained, scenes, tmp_path_factory):
    """On data with markup in each caption, file name and label, which is then deleted."""
    folder, entries = tmp_path_factory.mktemp("markup"), []
    (folder / "data").mkdir()
    for number, name in enumerate(captions_of(scenes)):
        photo(number).save(folder / "data" / f'"><i>{name}')
        entries.append({"image": f'"><i>{name}', "caption": f"{MARKUP} {number}", "labels": [f"<i>{number // 2 % 3}"]})
    run = shutil.copytree(trained, folder / "<i>run")
    vtssl.evaluate(run, {"data.train": dump(folder / "data/pairs.json", entries), "data.val_share": 0.3})
    shutil.rmtree(folder / "data")
    return run


@pytest.mark.parametrize("width", [1280, 360])
def test_a_browser_finds_the_figures_and_markup_as_typed_and_asks_for_nothing_else(browser, evaluated, width):
    page, requests, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto((evaluated / "report.html").as_uri())
    assert ([url for url in requests if not url.startswith("data:")], errors) == ([page.url], [])
    for name, key in {
        "retrieval": "text_to_image_r5",
        "linear": "top1",
        "zero_shot": "top1",
        "neighbours": "top1",
    }.items():
        result = json.loads((evaluated / f"eval/{name}.json").read_text())
        for suffix in ("", "_low", "_high"):
            assert f"{result[key + suffix]:.3f}" in page.inner_text(f"#{name}")
    assert [page.locator(parts).count() for parts in ("#training img", "#classes li", "circle", "#failures q")] == [
        4,
        3,
        21,
        5,
    ]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert all(caption.startswith(MARKUP) for caption in page.locator("q").all_inner_texts())
    assert page.get_attribute("#searches img", "alt").startswith('"><i>')
    assert (page.inner_text("h1"), page.inner_text("#classes li span")[:3]) == ("<i>run", "<i>")


def test_the_report_is_written_again_without_the_data(evaluated, command):
    before = (evaluated / "report.html").read_text()
    (evaluated / "report.html").unlink()
    assert command("report", evaluated).out == f"{evaluated / 'report.html'}\n"
    assert (evaluated / "report.html").read_text() == before


def test_the_worst_failures_show_what_the_model_retrieves(own_run, scenes):
    vtssl.evaluate(own_run)
    searches, model = json.loads((own_run / "eval/examples.json").read_text())["searches"], vtssl.load(own_run)
    paths = sorted((scenes / "val2017").iterdir())
    for search in searches["worst"]:
        scores = model.encode_images(paths, projected=True) @ model.encode_texts([search["caption"]], projected=True)[0]
        order = [paths[index].name for index in scores.argsort(descending=True)]
        assert [searches["pictures"][found["picture"]]["name"] for found in search["found"]] == order[:5]
        assert order.index(searches["pictures"][search["own"]]["name"]) + 1 == search["rank"] > 12


def test_a_run_with_no_steps_and_no_results_has_a_report(scenes, command):
    run = vtssl.pretrain(tiny(scenes, "run", {"train.steps": 0}))
    assert command("report", run).code == 0
    assert "no results yet" in (run / "report.html").read_text()
