"""How the members of a tar make samples. Only images, text and JSON are read: nothing is unpickled."""

import io
from collections.abc import Mapping
from typing import IO, NamedTuple

from vtssl.data.images.decoding import is_image_name
from vtssl.data.sources.readers.columns import label_names, texts
from vtssl.data.sources.readers.folders import is_visible
from vtssl.data.sources.readers.text import parse_json
from vtssl.errors import InputError
from vtssl.files import FORMAT_VERSION, NewerFormat
from vtssl.settings.sections import Source

TEXTS = ("txt", "json", "cls")
MAX_TEXT_BYTES = 4_000_000
OWN_MARK = "vtssl_format"


class Described(NamedTuple):
    name: str
    captions: list[str]
    labels: list[str]


def key_and_kind(member: str) -> tuple[str, str | None]:
    """A member's sample key, which ends at the last dot, and its kind: "image", one of TEXTS, or None."""
    key, _, suffix = member.removeprefix("./").rpartition(".")
    if not all(map(is_visible, key.split("/"))):
        return key, None
    return key, "image" if is_image_name(member) else suffix.lower() if suffix.lower() in TEXTS else None


def describe(member: str, beside: Mapping[str, bytes], shard: str, data: Source) -> Described:
    """The name, captions and labels of the image `member`, from the members that share its key."""
    where = f"{shard}, sample {key_and_kind(member)[0]}"
    try:
        text = {kind: content.decode(data.encoding).removeprefix("\ufeff") for kind, content in beside.items()}
        fields = parse_json(text["json"], where) if "json" in text else {}
        fields = fields if isinstance(fields, dict) else {}
        if OWN_MARK in fields:
            if fields[OWN_MARK] > FORMAT_VERSION:
                raise NewerFormat(f"{shard} was packed by a newer vtssl. Upgrade vtssl.")
            return Described(str(fields["name"]), texts(fields["captions"]), texts(fields["labels"]))
        caption = fields.get(data.caption_column) if data.caption_column else text.get("txt", fields.get("caption"))
        labels = fields.get(data.label_column) if data.label_column else text.get("cls")
        return Described(member, [] if caption is None else texts(caption), label_names(labels, data.label_separator))
    except UnicodeError:
        raise InputError(f"{where} is not {data.encoding} text. Set data.encoding.") from None
    except (KeyError, TypeError) as error:
        raise InputError(f"{where} has damaged JSON ({error}).") from None


def damaged(shard: str, how: str) -> InputError:
    return InputError(f"The shard {shard} is cut or damaged: {how}. Copy or pack it again.")


def check_end(shard: str, rest: io.RawIOBase | IO[bytes], last_read: bytes = b"") -> None:
    """Checks that only zeros follow the last member, since tarfile takes a cut or a broken header for the end."""
    while block := rest.read(2**16):
        if any(block):
            raise damaged(shard, "it goes on after a broken header")
        last_read += block[:1024]
    if len(last_read) < 512 or any(last_read[-512:]):
        raise damaged(shard, "it has no end mark")
