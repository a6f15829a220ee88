"""Visual-textual self-supervised pretraining, with the objective of Tsai et al. (2020)."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from vtssl.errors import Error, unknown

if TYPE_CHECKING:
    from vtssl.network.model import Model
    from vtssl.settings.config import Config
    from vtssl.tasks.terms.user import Term
    from vtssl.workflows.evaluate import evaluate, linear_eval
    from vtssl.workflows.loading import load
    from vtssl.workflows.pretrain import pretrain

__all__ = ["Config", "Error", "Model", "Term", "evaluate", "linear_eval", "load", "pretrain"]

# Imported on first use: torch takes seconds, and `vtssl --help` needs none of it.
_MODULES = {
    "Config": "settings.config",
    "Model": "network.model",
    "Term": "tasks.terms.user",
    "evaluate": "workflows.evaluate",
    "linear_eval": "workflows.evaluate",
    "load": "workflows.loading",
    "pretrain": "workflows.pretrain",
}


def __getattr__(name: str) -> Any:
    if name in ("information", "objectives"):
        return import_module(f"vtssl.{name}")
    if name not in _MODULES:
        raise unknown("vtssl has no", name, [*__all__, "information", "objectives"])
    return getattr(import_module(f"vtssl.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
