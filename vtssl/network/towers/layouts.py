"""Where a transformers model's files are, if sentence-transformers has wrapped it or peft has saved only an adapter."""

from pathlib import Path
from typing import Any, NamedTuple

from vtssl.errors import InputError
from vtssl.network.towers import hub

ADAPTER = "adapter_config.json"
MODULES = "modules.json"
_KEY = "The model"
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")

# Those of hub names, since each look at a repository is a request.
_known: dict[str, "Layout"] = {}


class Place(NamedTuple):
    """A folder or a repository, and a subfolder of it."""

    name: str
    folder: str = ""

    def path(self, file: str) -> str:
        return f"{self.folder}/{file}" if self.folder else file

    def find(self, *files: str) -> Path | None:
        return next(filter(None, (hub.find(_KEY, self.name, self.path(file)) for file in files)), None)

    def read(self, file: str, key: str = _KEY) -> Any:
        return hub.read_config(key, self.name, self.path(file)) or {}

    def locate(self) -> dict[str, Any]:
        """The arguments of from_pretrained."""
        return hub.locate(self.name) | ({"subfolder": self.folder} if self.folder else {})


class Layout(NamedTuple):
    base: Place
    """It has the configuration and the weights."""
    adapter: Place | None = None

    def holder(self, *files: str) -> Place:
        """The place of a tokenizer or a processor. An adapter that was saved with one was trained with it."""
        return self.adapter if self.adapter and self.adapter.find(*files) else self.base


def layout_of(name: str, key: str = _KEY) -> Layout:
    """`key` is the setting that names the model."""
    if name in _known and not hub.is_local(name):
        return _known[name]
    own = _first_module(name)
    layout = Layout(_base_of(own, key), own) if own.find(ADAPTER) else Layout(own)
    if not hub.is_local(name) and layout.base.find("config.json"):
        _known[name] = layout
    return layout


def model_config(key: str, name: str) -> dict[str, Any]:
    """The model's config.json. Empty if it has none."""
    return layout_of(name, key).base.read("config.json", key)


def sentence_modules(name: str) -> list[tuple[str, str]]:
    """The kind and the subfolder of each module of a sentence-transformers model. Any other model has none."""
    with hub.explained(_KEY, name, f"Check its {MODULES}."):
        return [(module["type"].rpartition(".")[2], module["path"]) for module in Place(name).read(MODULES)]


def further_modules(name: str) -> list[str]:
    """The modules after the first that change the direction of its embeddings."""
    return [kind for kind, _ in sentence_modules(name)[1:] if kind != "Normalize"]


def sentence_settings(name: str) -> dict[str, Any]:
    """What sentence-transformers adds to a model's tokenizer: `do_lower_case`, `max_seq_length` and a `prompt`."""
    if not sentence_modules(name):
        return Place(name).read("sentence_bert_config.json")
    first, whole = _first_module(name), Place(name).read("config_sentence_transformers.json")
    own = first.read("sentence_bert_config.json")
    limit = own.get("max_seq_length") or first.read("tokenizer_config.json").get("model_max_length")
    prompt = (whole.get("prompts") or {}).get(whole.get("default_prompt_name"))
    return whole | own | {"max_seq_length": limit and int(limit), "prompt": prompt}


def _first_module(name: str) -> Place:
    kind, folder = next(iter(sentence_modules(name)), ("", ""))
    return Place(name, folder if kind in ("Transformer", "CLIPModel") else "")


def _base_of(adapter: Place, key: str) -> Place:
    # As in transformers. A repository's own weights often have the adapter merged already.
    if hub.is_local(adapter.name) and adapter.find("config.json") and adapter.find(*_WEIGHTS):
        return adapter
    config, subject = adapter.read(ADAPTER, key), f"{key} is {adapter.name}, an adapter"
    remedy = f"Set base_model_name_or_path in its {ADAPTER} to the base's full path or hub name."
    if not (named := config.get("base_model_name_or_path")):
        raise InputError(f"{subject} that does not name its base. {remedy}")
    # A relative path is from wherever the training ran, which is usually a folder above the adapter.
    above = Path(hub.without_scheme(adapter.name)).resolve().parents if hub.is_local(adapter.name) else ()
    paths = {(folder / Path(named).expanduser()).resolve() for folder in (Path(), *above)}
    folders = sorted(str(path) for path in paths if Place(f"local-dir:{path}").find("config.json", MODULES))
    if len(folders) > 1:
        raise InputError(f"{subject} for {named}, which may be {' or '.join(folders)}. {remedy}")
    name = folders[0] if folders else "@".join(filter(None, (named, config.get("revision"))))
    try:
        with hub.explained("Its base", name, "Check that it is a transformers model."):
            hub.locate(name)
            if not hub.fetch(name, (base := _first_module(name)).path("config.json")):
                raise FileNotFoundError("it has no config.json")
    except InputError as error:
        raise InputError(f"{subject}. {error} Has the base moved? {remedy}") from None
    if base.find(ADAPTER):
        raise InputError(f"{subject} for {name}, which has an adapter too. Merge that one with peft first. {remedy}")
    return base
