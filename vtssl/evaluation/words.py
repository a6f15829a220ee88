"""The words of a caption, for measures that must not depend on a tower's tokenizer."""

import re

# Chinese and Japanese have no spaces, so each of their characters counts as a word.
# Python's \w lacks the marks that carry accents and, in India's and Thailand's scripts, vowels.
_WORD = re.compile(r"[\u3040-\u9fff]|(?:[^\W\u3040-\u9fff]|[\u0300-\u036f\u0900-\u0963\u0970-\u0eff])+")


def words_of(text: str) -> list[str]:
    """In lower case, and without punctuation."""
    return _WORD.findall(text.casefold())
