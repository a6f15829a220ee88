"""The model whose embeddings a student learns. It encodes each input once, and the run's cache keeps the result."""

from pathlib import Path

from torch import nn

from vtssl.errors import InputError
from vtssl.network.cached import CachedTower, frozen_parts
from vtssl.network.identity import weights_identity
from vtssl.network.model import Model
from vtssl.network.network import Network
from vtssl.settings.config import Config
from vtssl.storage.runs import Run

# The names of the teacher's sides among a run's frozen parts, and among a batch's targets.
TARGETS = {"image": "teacher image", "text": "teacher text"}


def check_teacher(teacher: Model, name: str) -> Model:
    if len(teacher.towers()) < 2:
        raise InputError(f"teacher is {name}, which has one tower. A teacher must embed both images and texts.")
    return teacher


def teacher_parts(teacher: Model, config: Config, folder: Path, precision: str) -> dict[str, CachedTower]:
    """To add to the student's `frozen_parts`. A student that keeps the teacher's image tower shares its work."""
    known = cached_by_its_run(teacher, Run.at(str(config.teacher)), precision)
    parts = {
        name: CachedTower(teacher, side, None, folder, config, precision, known.get(side))
        for side, name in TARGETS.items()
    }
    return parts | ({"image": parts[TARGETS["image"]]} if config.keeps_teachers_images else {})


def cached_by_its_run(model: Model, run: Run, precision: str) -> dict[str, CachedTower]:
    """The frozen parts of a finished run. Its cache is read, and gets nothing new."""
    if not (run.description.exists() and run.cache(config := run.read_config()).is_dir()):
        return {}
    parts = frozen_parts(model, config, run.cache(config), precision)
    for part in parts.values():
        part.cache.store.takes_more = False
    return parts


def embedding_width(model: Network) -> int:
    layers = [layer for layer in model.projection("image").modules() if isinstance(layer, nn.Linear)]
    return layers[-1].out_features if layers else model.width


def students_origin(teacher: Model, config: Config) -> dict[str, object]:
    """Each side has a head of its own that leads into the teacher's space, or else has the teacher's."""
    projections: dict[str, object] = {side: {"bias": True} for side in TARGETS}
    if config.keeps_teachers_images:
        head = teacher.projection("image")
        kept = {"bias": head.bias is not None} if isinstance(head, nn.Linear) else {"mlp": True}
        projections["image"] = None if isinstance(head, nn.Identity) else kept
    return {"teacher": weights_identity(teacher), "projections": projections}


def has_taught(teacher: Model, student: Network) -> bool:
    return (student.origin or {}).get("teacher") == weights_identity(teacher)
