"""word2vec's questions: `: name` opens a section, and a line of four words asks whether a is to b as c is to d."""

import unicodedata
from pathlib import Path

from vtssl.data.sources.readers.text import read_lines
from vtssl.errors import InputError

Questions = dict[str, list[list[str]]]


def read_analogies(path: Path, encoding: str) -> Questions:
    sections: Questions = {}
    name = "questions"
    for number, line in enumerate(map(str.strip, read_lines(path, encoding)), start=1):
        if line.startswith(":"):
            name = line[1:].strip()
        elif len(words := unicodedata.normalize("NFC", line).split()) == 4:
            sections.setdefault(name, []).append(words)
        elif words:
            raise InputError(f"{path}, line {number} has {len(words)} words. Give four, such as: man woman king queen")
    if not sections:
        raise InputError(f"{path} has no questions.")
    return sections
