"""Rewrites the tables of docs/settings.md from the settings' docstrings: python docs/write_settings_page.py"""

import itertools
import json
from pathlib import Path

from vtssl.settings.config import SCHEMA, Config

PAGE = Path(__file__).with_name("settings.md")
MARK = "<!-- The tables below are written by docs/write_settings_page.py. -->\n"


def tables():
    lines = []
    for section, items in itertools.groupby(
        sorted(Config.load().flat().items(), key=lambda item: "." in item[0]), lambda item: item[0].rpartition(".")[0]
    ):
        lines += ["", f"## {SCHEMA.title(section)}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, value in items:
            choices = SCHEMA.placeholder(key).split("|")
            among = f" One of {', '.join(choices)}." if len(choices) > 1 and "true" not in choices else ""
            about = SCHEMA.help[key].replace("<", "\\<").replace("|", "\\|")
            default = (value if isinstance(value, str) else json.dumps(value)).replace("|", "\\|")
            lines.append(f"| `{key}` | `{default}` | {about}{among} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + tables())
