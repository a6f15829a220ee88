"""How the members of a tar make samples. Only images, text and JSON are read: nothing is unpickled."""

import io
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any, NamedTuple

from vtssl.data.images.decoding import is_image_name
from vtssl.data.records import Fields
from vtssl.data.sources.readers.cells import label_names, phrase_of, texts
from vtssl.data.sources.readers.column_names import preview, split_position
from vtssl.data.sources.readers.folders import is_visible
from vtssl.data.sources.readers.templates import templates_of
from vtssl.data.sources.readers.text import parse_json
from vtssl.errors import InputError
from vtssl.formats.files import FORMAT_VERSION, NewerFormat
from vtssl.settings.sections import Source

TEXTS = ("txt", "json", "cls")
MAX_TEXT_BYTES = 4_000_000
OWN_MARK = "vtssl_format"


class Member(NamedTuple):
    """A file in a tar. Its name is its key, a dot, and its field, such as jpg or caption.txt."""

    name: str
    key: str
    field: str

    @property
    def is_image(self) -> bool:
        return is_image_name(self.name)

    @property
    def stem(self) -> str:
        """The part of the field before its ending."""
        return self.field.rpartition(".")[0]


class Described(NamedTuple):
    name: str
    captions: list[str]
    labels: list[str] | str
    """Text, with `whole_cells`, is a cell that is yet to be divided."""
    split: str = ""
    ids: Sequence[str] = ()
    fields: Fields = {}


def member_of(name: str) -> Member | None:
    """None for a file that is never read. As in webdataset, the key ends at the first dot of the file's name."""
    folder, slash, file = name.removeprefix("./").rpartition("/")
    key, _, field = file.partition(".")
    is_read = is_image_name(name) or (field and field.rpartition(".")[2].lower() in TEXTS)
    is_hidden = not all(map(is_visible, (*folder.split("/"), file)))
    return Member(name, folder + slash + key, field.lower()) if is_read and not is_hidden else None


def samples_of(
    members: Sequence[Member], contents: Mapping[str, bytes], shard: str, data: Source, whole_cells: bool = False
) -> Iterator[tuple[int, Described]]:
    """The samples among the members of one key, each with the position of its image. `contents` has the texts.

    A further image, such as 0001.seg.png beside 0001.jpg, is passed over. But a packed folder may have cat.1.jpg and
    cat.2.jpg, so images that have texts of their own, or share none, are samples of their own.
    """
    fields = {member.field: contents[member.name] for member in members if not member.is_image}
    images = {position: member for position, member in enumerate(members) if member.is_image}
    if data.image_column:
        images = {n: m for n, m in images.items() if data.image_column.lower() in (m.field, m.stem)} or images
    plain = [position for position, member in images.items() if not member.stem]
    apart = [n for n, m in images.items() if m.stem and any(f"{m.stem}.{kind}" in fields for kind in TEXTS)]
    others = plain or sorted(images.keys() - apart)
    shared = _shared(fields, data, guess=not apart and len(others) == 1)
    if not plain and len(others) > 1 and shared:
        raise InputError(
            f"{shard}, sample {members[0].key} has the images {preview(images[n].field for n in others)}. "
            "Choose one with data.image_column."
        )
    owned = {n: {k: fields[f] for k in TEXTS if (f := f"{images[n].stem}.{k}") in fields} for n in apart}
    for position, beside in sorted((dict.fromkeys(others, shared) | owned).items()):
        yield position, _describe(images[position], beside, shard, data, whole_cells)


def _shared(fields: Mapping[str, bytes], data: Source, guess: bool) -> dict[str, bytes]:
    """The texts of a key by their kind. With `guess`, a kind's only field counts whatever its name."""
    found: dict[str, bytes] = {}
    for kind in TEXTS:
        alike = [field for field in fields if field.endswith(f".{kind}")]
        for field in (kind, f"caption.{kind}", *(alike if guess and len(alike) == 1 else ())):
            if field in fields:
                found.setdefault(kind, fields[field])
    named = (data.caption_column or "").lower().removesuffix(".txt") + ".txt"
    return found | ({"named": fields[named]} if named in fields else {})


def _describe(image: Member, beside: Mapping[str, bytes], shard: str, data: Source, whole_cells: bool) -> Described:
    where = f"{shard}, sample {image.key}"
    try:
        text = {kind: content.decode(data.encoding).removeprefix("\ufeff") for kind, content in beside.items()}
        fields = parse_json(text["json"], where) if "json" in text else {}
        fields = fields if isinstance(fields, dict) else {}
        if OWN_MARK in fields:
            if fields[OWN_MARK] > FORMAT_VERSION:
                raise NewerFormat(f"{shard} was packed by a newer vtssl. Upgrade vtssl.")
            own = Described(str(fields["name"]), texts(fields["captions"]), texts(fields["labels"]))
            ids = texts(fields["ids"]) if data.group_column and "ids" in fields else []
            return own._replace(ids=ids, fields=fields.get("fields", {}))
        caption: Any
        if templates := templates_of(data):
            caption = [own.fill([phrase_of(fields.get(name)) for name in own.columns]) for own in templates]
        elif data.caption_column:
            caption = fields.get(data.caption_column, text.get("named"))
        else:
            caption = text.get("txt", fields.get("caption"))
        labels = fields.get(data.label_column) if data.label_column else text.get("cls")
        position = split_position(list(fields), data)
        split = "" if position is None else str(list(fields.values())[position])
        captions = [] if caption is None else texts(caption)
        if not (whole_cells and isinstance(labels, str)):
            labels = label_names(labels, data.label_separator)
        group = phrase_of(fields.get(data.group_column)) if data.group_column != Source.group_column else ""
        return Described(image.name, captions, labels, split, [group] if group else [])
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
