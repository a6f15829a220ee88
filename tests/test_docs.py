"""The site builds in strict mode, which checks every link and anchor of the pages."""

import re
import shutil
import subprocess
import sys

import pytest
import yaml
from support import ROOT

import vtssl

pytestmark = pytest.mark.slow


def build(root, site):
    command = [sys.executable, "-m", "mkdocs", "build", "--site-dir", site]
    return subprocess.run(command, cwd=root, capture_output=True, text=True)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    done = build(ROOT, folder)
    assert done.returncode == 0, done.stderr
    return folder


def test_the_reference_has_every_public_name_and_each_member_that_the_pages_use(site):
    names = {
        f"{module.__name__}.{name}"
        for module in (vtssl, vtssl.objectives, vtssl.information)
        for name in module.__all__
    }
    members = re.findall(r"\bmodel\.(\w+)", (ROOT / "docs/python.md").read_text())
    names |= {f"vtssl.Model.{member}" for member in [*members, "forward"]}
    assert names - set(re.findall(r'id="([\w.]+)"', (site / "docs/api.html").read_text())) == set()


def test_a_link_to_the_source_shows_it(site):
    assert 'href="../vtssl/objectives/total.py.html"' in (site / "docs/method.html").read_text()
    assert "ssl_loss" in (site / "vtssl/objectives/total.py.html").read_text()
    assert 'href="configs/adapt.yaml.html"' in (site / "configs.html").read_text()


def test_no_page_loads_anything_from_another_host(site):
    remote = re.compile(r'<(?:script|link|img)\b[^>]*"(?:https?:)?//')
    assert [page.name for page in site.rglob("*.html") if remote.search(page.read_text())] == []


def test_the_readme_lists_the_pages_as_the_navigation_does():
    tables = re.findall(r"^\| \w+ \| Covers \|\n(.*?)\n\n", (ROOT / "README.md").read_text(), re.DOTALL | re.MULTILINE)
    _, *groups = yaml.safe_load((ROOT / "mkdocs.yml").read_text())["nav"]
    assert [re.findall(r"\]\((.+?)\)", table) for table in tables] == [paths_in(group) for group in groups]


def paths_in(entry):
    if isinstance(entry, str):
        return [entry]
    return [path for part in (entry.values() if isinstance(entry, dict) else entry) for path in paths_in(part)]


def test_broken_links_and_anchors_fail_the_build(tmp_path):
    root = tmp_path / "repository"
    (root / "docs").mkdir(parents=True)
    shutil.copy(ROOT / "docs/site_hooks.py", root / "docs")
    config = yaml.safe_load((ROOT / "mkdocs.yml").read_text())
    pages = ["README.md", "CHANGELOG.md", "CONTRIBUTING.md", "docs/page.md"]
    (root / "mkdocs.yml").write_text(yaml.safe_dump(config | {"nav": pages, "watch": []}))
    broken = ["gone.md", "../gone.py", "../gone", "../README.md#gone"]
    for page in pages:
        (root / page).write_text("# Title\n")
    (root / "docs/page.md").write_text(" ".join(f"[a link]({link})" for link in broken))
    done = build(root, tmp_path / "site")
    assert done.returncode == 1
    assert [link for link in broken if not re.search(f"WARNING.*'{link}'", done.stderr)] == []
