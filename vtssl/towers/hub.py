"""Reading a published model's files, from a folder or the Hugging Face hub, and saying why one cannot be had."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import errors, get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

from vtssl.errors import InputError, first_line


def without_scheme(name: str) -> str:
    """A name without the prefix that timm and open_clip put before a folder or a repository."""
    return re.sub(r"^(hf[-_]hub|local-dir):", "", name)


def is_repository(name: str) -> bool:
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not Path(name).exists()


def fetch(name: str, file: str) -> Path | None:
    """A file of a model's folder or repository, or None if it has none or the hub cannot be reached."""
    if not is_repository(name := without_scheme(name)):
        return Path(name, file) if Path(name, file).is_file() else None
    if (cached := try_to_load_from_cache(name, file)) is not None:
        return Path(cached) if isinstance(cached, str) else None
    try:
        # One request first, since the download would retry for half a minute.
        with suppress(errors.EntryNotFoundError):
            get_hf_file_metadata(hf_hub_url(name, file))
        return Path(hf_hub_download(name, file))
    except Exception:  # Whoever then builds the model names the cause.
        return None


def read_config(key: str, name: str, file: str) -> Any:
    """The content of a model's JSON file, or None if it has none. `key` is the setting that names the model."""
    with explained(key, name, f"Check its {file}."):
        return json.loads(path.read_bytes()) if (path := fetch(name, file)) else None


def check_reachable(key: str, repository: str) -> None:
    """Fails fast if an uncached model cannot be fetched. The hub's client would retry each file for half a minute."""
    files = ("config.json", "model.safetensors", "pytorch_model.bin")
    try:
        if not any(isinstance(try_to_load_from_cache(repository, file), str) for file in files):
            get_hf_file_metadata(hf_hub_url(repository, files[0]))
    except Exception as error:
        refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)
        if refused or isinstance(error, errors.HFValidationError):
            raise InputError(
                f"{key} is {repository}, which is neither a folder nor a model that the Hugging Face hub offers. "
                "Check the name; for a private model, run `hf auth login`."
            ) from None
        raise InputError(
            f"{key} is {repository}, which is not on this machine, and the Hugging Face hub cannot be reached "
            f"({first_line(error)}). Connect once to download it, name a local folder, "
            "or train from scratch with --config coco-scratch."
        ) from None


@contextmanager
def explained(key: str, name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # These libraries raise many types.
        raise InputError(f"{key} is {name}, which cannot be built: {first_line(error)}. {remedy}") from None
