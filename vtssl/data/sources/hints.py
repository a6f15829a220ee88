"""What to suggest to someone whose source gave no captions or no records."""

import itertools
import json
import tarfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

from vtssl.data.sources.formats import SUFFIXES
from vtssl.data.sources.readers.column_names import preview
from vtssl.data.sources.shards.catalogue import catalogues, is_url, names_shards
from vtssl.data.sources.shards.remote import RemoteFile
from vtssl.data.sources.shards.samples import MAX_TEXT_BYTES, member_of
from vtssl.data.sources.split_names import split_in
from vtssl.errors import InputError

_MEMBERS_LOOKED_AT = 20


def hint_for(source: str) -> str:
    """A sentence that names the text fields of shards, or the manifest in a folder. It may be empty."""
    if names_shards(source):
        with suppress(InputError, OSError, tarfile.TarError, StopIteration):
            shard = next(shard for catalogue in catalogues(source).values() for shard in catalogue.shards)
            if fields := _fields(shard.address):
                best = max(fields, key=lambda name: len(fields[name].split()) if isinstance(fields[name], str) else 0)
                return f" Its samples have the fields {preview(fields)}. Name one, as in --data.caption_column {best}."
        return ""
    found = sorted(
        path for suffix in SUFFIXES for path in Path(source).glob(f"*{suffix}") if split_in(path.stem) != "test"
    )
    return f" Did you mean --data.train {found[0]}?" if found else ""


def _fields(address: str) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    opened: Any = RemoteFile(address) if is_url(address) else Path(address).open("rb")  # noqa: SIM115
    with opened, tarfile.open(fileobj=opened, mode="r|") as tar:
        for entry in itertools.islice(filter(tarfile.TarInfo.isreg, tar), _MEMBERS_LOOKED_AT):
            if (member := member_of(entry.name)) and not member.is_image:
                content = cast(IO[bytes], tar.extractfile(entry)).read(MAX_TEXT_BYTES)
                with suppress(ValueError, TypeError, RecursionError):
                    own = json.loads(content) if member.field.endswith("json") else {member.field: content.decode()}
                    fields |= own if isinstance(own, dict) else {}
    return fields
