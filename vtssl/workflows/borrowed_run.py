"""A run of no steps for a model that has no run, so that its results have a place. It holds no weights."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vtssl.console import log
from vtssl.errors import InputError
from vtssl.network.loading import load
from vtssl.network.starting import implied_settings
from vtssl.runtime.launch import join_launch
from vtssl.seeds import stable_hash
from vtssl.settings.config import Config, device_of
from vtssl.storage.runs import MODEL_DESCRIPTION, Launch, Run
from vtssl.training.resume import loaded_revisions

_PRESETS = {("image", "text"): "coco-paper", ("image",): "finetune", ("text",): "finetune-text"}


def needs_run(given: Run) -> bool:
    return not given.description.exists() and bool(given.published() or (given.path / MODEL_DESCRIPTION).exists())


def run_for(given: Run, overrides: Mapping[str, Any]) -> Run:
    """`given` itself if it is a run, and otherwise runs/<the model's name>, on the data that `overrides` name."""
    if not needs_run(given):
        return given

    def make() -> Run:
        model = load(given.path)
        own = {"init": given.path.as_posix(), "train.steps": 0, "data.root": None}
        config = Config.load(_PRESETS[tuple(model.towers())], own).resolved()
        name = str(config.init)
        run = Run(Path("runs", Path(name if given.path.exists() else name.partition("@")[0]).name))

        def is_of_it(run: Run) -> bool:
            return bool(run.description.exists() and run.published()) and run.read_config().init == name

        if given.out != given.path:
            run = Run(given.out)
            if run.description.exists() and (run.model.exists() or not is_of_it(run)):
                raise InputError(f"{run.path} holds another run. Choose another --out.")
        elif run.path.exists() and (run.model.exists() or not is_of_it(run)):
            run = Run(run.path.with_name(f"{run.path.name}-{stable_hash(name) % 16**6:06x}"))
        config = config.changed(implied_settings(model, config) | {"out": str(run.path)}).for_evaluation(overrides)
        run.check_free(config)
        run.record(config, Launch(0, 1, "fp32", "", revisions=loaded_revisions(config)))
        log.info(f"The results of {config.init} go to {run.path}.")
        return Run(run.path, given.split)

    return join_launch(device_of(overrides)).processes.on_main(make)
