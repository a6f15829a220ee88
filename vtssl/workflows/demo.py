"""`vtssl demo`: the reader, loop and probe of a real run, on scenes that need no download."""

from pathlib import Path

from vtssl.data.scenes import draw_scenes
from vtssl.runtime.launch import join_launch
from vtssl.settings.config import Config
from vtssl.storage.runs import Result, Run
from vtssl.workflows.evaluate import evaluate
from vtssl.workflows.pretrain import pretrain


def demo(config: Config, train: int = 4000, val: int = 1000) -> dict[str, dict[str, Result]]:
    """Generates the scenes and trains on them. Returns the results of the starting weights and of the trained ones."""
    out = Path(str(config.resolved().out))
    scenes = out / "scenes"
    processes = join_launch(config.device, training=True).processes
    processes.on_main(lambda: Run(out).check_free(config))
    processes.on_main(lambda: None if scenes.exists() else draw_scenes(scenes, train, val))
    trained = pretrain(config.changed({"data.root": str(scenes)}))
    results = evaluate(trained, {"device": config.device})
    start = Run(trained).untrained.read_results()
    return ({"untrained": start} if start else {}) | {"trained": results}
