"""Finding a published model's files, in a folder or at one commit of a repository on the Hugging Face hub.

A repository is named as NAME or NAME@REVISION. Within a process, a name keeps the commit that it first meant.
"""

import json
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import (
    constants,
    errors,
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)

from vtssl.errors import InputError, first_line

# Seconds: how long to wait for the hub if the weights are cached, and how long to do without it afterwards.
_PATIENCE, _PAUSE = 2, 30
_WEIGHTS = (".safetensors", ".bin", ".pth", ".npz")
# Every model has one of these files.
_MARKS = ("config.json", "open_clip_config.json", "modules.json", "adapter_config.json")

_commits: dict[str, str] = {}
_paused_until: dict[str, float] = {}
_loaded: dict[str, str] = {}


class _Unavailable(Exception):
    """Its arguments are a repository's name and the reason. `explained` adds the setting."""


def without_scheme(name: str) -> str:
    """A name without the prefix that timm and open_clip put before a folder or a repository."""
    return re.sub(r"^(hf[-_]hub|local-dir):", "", name)


def is_local(name: str) -> bool:
    return name.startswith("local-dir:") or Path(without_scheme(name)).exists()


def locate(name: str, known_as: str | None = None) -> dict[str, Any]:
    """The arguments with which transformers loads a model. `known_as` is the user's name for it, if that is another."""
    if is_local(name):
        return {"pretrained_model_name_or_path": without_scheme(name), "local_files_only": True}
    repository, commit, online = _resolve(name)
    _loaded[known_as or name] = commit
    return {"pretrained_model_name_or_path": repository, "revision": commit, "local_files_only": not online}


def pinned(name: str) -> str:
    """NAME@COMMIT for a model that this process has loaded from the hub. Any other name stays as it is."""
    return f"{name.partition('@')[0]}@{_loaded[name]}" if name in _loaded and not is_local(name) else name


def fetch(name: str, *files: str) -> Path | None:
    """The first of these files that a model has. Without the hub, it has only those that are cached."""
    return next(filter(None, (_fetch(name, file) for file in files)), None)


def find(key: str, name: str, file: str) -> Path | None:
    """A model's file, or None if it has none. `key` is the setting that names the model."""
    # A name with no owner may be an architecture's. If a model cannot be had, whoever builds it names the cause.
    if is_local(name) or re.fullmatch(r"\w[\w.-]*/\w[\w.-]*(@.+)?", without_scheme(name)):
        with explained(key, name, f"Check its {file}."), suppress(_Unavailable):
            return fetch(name, file)
    return None


def read_config(key: str, name: str, file: str) -> Any:
    with explained(key, name, f"Check its {file}."):
        return json.loads(path.read_bytes()) if (path := find(key, name, file)) else None


@contextmanager
def explained(key: str, name: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except _Unavailable as error:
        needed, reason = error.args
        subject = name if needed == without_scheme(name) else f"{name}, and needs {needed}"
        raise InputError(f"{key} is {subject}, which {reason}") from None
    except Exception as error:  # These libraries raise many types.
        raise InputError(f"{key} is {name}, which cannot be built: {first_line(error)}. {remedy}") from None


def _fetch(name: str, file: str) -> Path | None:
    if is_local(name):
        return path if (path := Path(without_scheme(name), file)).is_file() else None
    repository, commit, online = _resolve(name)
    cached = try_to_load_from_cache(repository, file, revision=commit)
    if cached is None and online:
        return _download(repository, file, commit)
    return Path(cached) if isinstance(cached, str) else None


def _resolve(name: str) -> tuple[str, str, bool]:
    """A name's repository and commit, and whether the hub offers them now. If it does not, the cache must do."""
    name = without_scheme(name)
    repository, _, revision = name.partition("@")
    revision = _commits.get(name) or revision or constants.DEFAULT_REVISION
    cached = _snapshot(repository, revision)
    has_weights = cached is not None and any(file.suffix in _WEIGHTS for file in cached.rglob("*"))
    if has_weights and time.monotonic() < _paused_until.get(name, 0):
        return repository, revision, False
    try:
        commit = _ask_hub(repository, revision, _PATIENCE if has_weights else constants.HF_HUB_ETAG_TIMEOUT)
    except Exception as error:
        if cached is None:
            raise _Unavailable(name, _reason(error)) from None
        _paused_until[name] = time.monotonic() + _PAUSE
        return repository, _commits.setdefault(name, cached.name), False
    return repository, _commits.setdefault(name, commit), True


def _snapshot(repository: str, revision: str) -> Path | None:
    with suppress(errors.LocalEntryNotFoundError, errors.HFValidationError):
        # No pattern, or it would insist on every file of the repository.
        return Path(snapshot_download(repository, revision=revision, local_files_only=True, allow_patterns=[]))
    return None


def _ask_hub(repository: str, revision: str, seconds: float) -> str:
    """The commit of a revision. One request comes first, since a download would retry for half a minute."""
    for file in _MARKS:
        try:
            commit = get_hf_file_metadata(hf_hub_url(repository, file, revision=revision), timeout=seconds).commit_hash
        except errors.HfHubHTTPError as error:
            # The hub names the commit even for a missing file, but a mirror may not.
            commit = error.response.headers.get(constants.HUGGINGFACE_HEADER_X_REPO_COMMIT)
            if not _is_missing(error) or (file == _MARKS[-1] and not commit):
                raise
        if commit:
            if commit != revision:  # The cache learns what a branch means only from a download that names it.
                _download(repository, file, revision)
            return commit
    raise OSError("its answer names no commit")


def _download(repository: str, file: str, revision: str) -> Path | None:
    try:
        return Path(hf_hub_download(repository, file, revision=revision))
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        if _is_missing(error) or _is_missing(error.__cause__):
            return None
        raise


def _is_missing(error: BaseException | None) -> bool:
    """Whether it is a file that is missing. A mirror gives a bare 404, which the client takes for a bad connection."""
    whole = errors.RepositoryNotFoundError | errors.RevisionNotFoundError
    return (
        isinstance(error, errors.HfHubHTTPError) and error.response.status_code == 404 and not isinstance(error, whole)
    )


def _reason(error: Exception) -> str:
    if isinstance(error, errors.RevisionNotFoundError):
        return "names a revision that the repository does not have. After the @, give a commit, a branch or a tag."
    refused = isinstance(error, errors.HfHubHTTPError) and error.response.status_code in (401, 403, 404)
    if refused or isinstance(error, errors.HFValidationError):
        return (
            "is neither a folder nor a model that the Hugging Face hub offers. "
            "Check the name; for a private model, run `hf auth login`."
        )
    return (
        f"is not on this machine, and the Hugging Face hub cannot be reached ({first_line(error)}). "
        "Connect once to download it, name a local folder, or train from scratch with --config coco-scratch."
    )
