import json
import shutil

import pytest
from manifests import captions_of, dump
from photos import photo
from support import tiny

import vtssl

MARKUP = "<b>{{ 7*7 }}</b> & </q><script>document.title='run'</script> <img src=x> $\\frac$"


@pytest.fixture(scope="module")
def evaluated(trained, scenes, tmp_path_factory):
    """On data with markup in each caption, file name and label, which is then deleted."""
    folder, entries = tmp_path_factory.mktemp("markup"), []
    (folder / "data").mkdir()
    for number, name in enumerate(captions_of(scenes)):
        photo(number).save(folder / "data" / f'"><i>{name}')
        entries.append({"image": f'"><i>{name}', "caption": f"{MARKUP} {number}", "labels": [f"<i>{number // 2 % 3}"]})
        entries[-1]["<u>colour"] = ["<img src=x>red", "=</td>" + "W" * 33][number % 2]
    run = shutil.copytree(trained, folder / "<i>run")
    vtssl.evaluate(run, {"data.train": dump(folder / "data/pairs.json", entries), "data.val_share": 0.5})
    shutil.rmtree(folder / "data")
    return run


@pytest.mark.parametrize("width", [1280, 360])
def test_a_browser_finds_the_figures_and_markup_as_typed_and_asks_for_nothing_else(browser, evaluated, width):
    page, requests, errors = browser.new_page(viewport={"width": width, "height": 800}), [], []
    page.on("request", lambda request: requests.append(request.url))
    page.on("console", lambda message: errors.append(message.text))
    page.goto((evaluated / "report.html").as_uri())
    assert ([url for url in requests if not url.startswith("data:")], errors) == ([page.url], [])
    assert page.inner_text("#retrieval").count("recall at") == 0
    for fold in page.locator("details:not([open]) > summary").element_handles():
        fold.click()
    assert page.inner_text("#retrieval").count("recall at") == 12
    for name, key in {
        "attributes": "precision_at_10",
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
        36,
        5,
    ]
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert all(caption.startswith(MARKUP) for caption in page.locator("q").all_inner_texts())
    assert "<img src=x>red (" in page.inner_text("#attribute-queries")
    assert all(text in page.inner_text("#by-value") for text in ("<u>colour", "<img src=x>red (", "=</td>WWW"))
    assert page.inner_text("#answer").startswith("This model")
    confusion = json.loads((evaluated / "eval/linear.json").read_text())["confusion"]
    head, *rows = (row.locator("th, td").all_inner_texts() for row in page.locator("#confusion-linear tr").all())
    shown = {row[0]: {n: int(c) for n, c in zip(head[1:-1], row[1:-1], strict=True) if int(c)} for row in rows}
    assert shown == confusion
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
