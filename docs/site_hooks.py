"""MkDocs hooks that lay the site out as the repository is, so that one relative link works in both.

The pages of docs/ stay under docs/, and the README is the home page. Each source file or folder that a page links to
becomes a page too.
"""

import posixpath
import re
from pathlib import Path

from mkdocs.structure.files import File, Files, InclusionLevel

ROOT = Path(__file__).parents[1]
TOP_PAGES = ("README.md", "CHANGELOG.md", "CONTRIBUTING.md")
COPIED = (".md", ".png", ".svg", ".css")
LINK = re.compile(r"\]\(([\w./-]+)[)#]")


class Source(File):
    """A page that shows a file of the repository, or lists a folder."""

    def __init__(self, path, config):
        super().__init__(path, None, config.site_dir, False, dest_uri=f"{path}.html")
        self.inclusion = InclusionLevel.NOT_IN_NAV
        self.content_string = f"---\nsearch: {{exclude: true}}\n---\n# `{path}`\n\n{_shown(ROOT / path)}\n"

    def is_documentation_page(self):
        return True


def on_files(files, config):
    kept = [file for file in files if file.src_dir != config.docs_dir]
    own = [f"docs/{file.src_uri}" for file in files if file not in kept and file.src_uri.endswith(COPIED)]
    site = Files([*kept, *(File(path, str(ROOT), config.site_dir, False) for path in [*TOP_PAGES, *own])])
    pages = list(site.documentation_pages())
    while pages:
        for path in _linked(pages.pop()):
            if path not in site.src_uris:
                pages.append(Source(path, config))
                site.append(pages[-1])
    return site


def on_page_markdown(markdown, page, **_):
    """A bar in a table's code is escaped for GitHub, and Python-Markdown would print the backslash."""
    if isinstance(page.file, Source):
        return markdown
    return re.sub(r"`[^`\n]+`", lambda code: code[0].replace("\\|", "|"), markdown)


def _linked(page):
    """The paths in the repository that a page links to. MkDocs reports the links that lead nowhere."""
    if isinstance(page, Source) and (ROOT / page.src_uri).is_file():
        return []
    folder = posixpath.dirname(page.src_uri)
    paths = [posixpath.normpath(posixpath.join(folder, link)) for link in LINK.findall(page.content_string)]
    return [path for path in paths if not path.startswith(("..", "/")) and (ROOT / path).exists()]


def _shown(path):
    if path.is_file():
        return f"``````{path.suffix[1:]}\n{path.read_text(encoding='utf-8')}\n``````"
    sources = sorted(file for file in path.rglob("*") if file.suffix in (".py", ".yaml"))
    return "\n".join(f"- [`{file.relative_to(path)}`]({file.relative_to(path.parent).as_posix()})" for file in sources)
