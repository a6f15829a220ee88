"""`train.keep` and `train.patience`: which weights become the model, and when to stop looking for better ones."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vtssl.network.model import Model
from vtssl.settings.sections import Train
from vtssl.training.recall import Scores

# The shares of the way from the starting weights to the last ones that are tried (WiSE-FT, Wortsman et al., 2022).
SHARES = (0.25, 0.5, 0.75)
# How often a run that has learned nothing may seem to beat its start.
_FALSE_ALARMS = 0.05


class Candidate(NamedTuple):
    step: int
    scores: Scores
    weights: dict[str, Tensor]
    share: float = 1.0


class Selection:
    """Follows the validations of a run. It is checkpointed, so a resumed run chooses as an unbroken one does."""

    def __init__(self, model: Model, settings: Train, validation_set: str = "") -> None:
        """`validation_set` is the identity of the data that gives the scores."""
        self._validation_set = self._scored_on = validation_set
        self._settings, self.keeps_best = settings, settings.keep == "best"
        # Only what can change is copied.
        frozen = {name for name, weight in model.named_parameters(remove_duplicate=False) if not weight.requires_grad}
        self._live = {name: t for name, t in model.state_dict().items() if self.keeps_best and name not in frozen}
        self.start: Candidate | None = None
        self.best: Candidate | None = None
        self.kept: Candidate | None = None
        """What the run chose before it was extended. Only something better takes its place."""
        self._validations = self._since_best = 0
        self.is_owed = False
        """Whether a signal cut off a validation, which a resumed run must then make first."""

    @property
    def steers(self) -> bool:
        return self.keeps_best or self._settings.patience is not None

    @property
    def is_out_of_patience(self) -> bool:
        return self._settings.patience is not None and self._since_best >= self._settings.patience

    def begin(self, scores: Scores) -> None:
        self.start = Candidate(0, scores, self._copy())

    def resume(self, step: int, chosen: dict[str, Any], score: Callable[[], Scores]) -> bool:
        """Goes on from the checkpoint of `step`. `chosen` is what `choose` returned if the run has ended before.

        Returns whether those chosen weights, or better ones, are still among the candidates.
        """
        if self.start is None:
            return not (self.keeps_best and chosen.get("step"))
        last = self._copy()
        if self._scored_on != self._validation_set:  # Scores on other images cannot be compared with the coming ones.
            for name, held in self._held().items():
                self._load(held.weights)
                setattr(self, name, held._replace(scores=score()))
        wanted = chosen.get("step", 0), chosen.get("share", 1.0)
        found = next((held for held in self._held().values() if (held.step, held.share) == wanted), None)
        if found is None and wanted[0] == step:
            found = self._between(last, *wanted, score)
        self._load(last)
        self.kept = found if found and found.step else self.kept
        return found is not None or bool(self.kept and self.kept.step > wanted[0])

    def note(self, step: int, scores: Scores) -> bool:
        """Returns whether the weights of now are the ones to keep so far.

        Patience counts from the best trained weights and not from the start, since a good start often dips at first.
        """
        self._validations, self._since_best, self.is_owed = self._validations + 1, self._since_best + 1, False
        if not math.isfinite(scores.score) or (self.best and scores.score <= self.best.scores.score):
            return False
        self.best, self._since_best = Candidate(step, scores, self._copy()), 0
        return self._beats_start(self.best) and not (self.kept and self.kept.scores.score >= scores.score)

    def choose(self, step: int, score: Callable[[], Scores]) -> dict[str, Any]:
        """Leaves the chosen weights in the model, and says what they are. `score` validates the model as it is."""
        if self.start is None:
            return {"step": step, "share": 1.0, "since_best": self._since_best} if self.steers else {}
        last = self._copy()
        mixes = (self._between(last, step, share, score) for share in SHARES)
        best = max(itertools.chain(filter(None, [self.kept, self.best]), mixes), key=lambda one: one.scores.score)
        kept = best if self._beats_start(best) else self.start
        # It has passed the test before, and more validations since then are no evidence against it.
        if self.kept and self.kept.scores.score >= kept.scores.score:
            kept = best = self.kept
        self._load(kept.weights)
        about = {"step": kept.step, "share": kept.share, "score": kept.scores.score, "since_best": self._since_best}
        return about | {"start": self.start.scores.score, "best": best.scores.score, "noise": self._noise(best)}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"validations": self._validations, "since_best": self._since_best, "owed": self.is_owed}
        state["scored_on"] = self._validation_set
        for name, held in self._held().items():
            state |= {name: [held.step, held.scores.score, held.share], f"{name}_by_image": held.scores.by_image}
            state |= {f"{name}:{key}": weight for key, weight in held.weights.items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._validations, self._since_best, self.is_owed = state["validations"], state["since_best"], state["owed"]
        self._scored_on = state["scored_on"]
        for name in state.keys() & {"start", "best", "kept"}:
            (step, score, share), weights = state[name], {key: state[f"{name}:{key}"] for key in self._live}
            setattr(self, name, Candidate(step, Scores(score, state[f"{name}_by_image"], {}), weights, share))

    def _held(self) -> dict[str, Candidate]:
        candidates = {"start": self.start, "best": self.best, "kept": self.kept}
        return {name: held for name, held in candidates.items() if held}

    def _between(self, last: dict[str, Tensor], step: int, share: float, score: Callable[[], Scores]) -> Candidate:
        assert self.start is not None
        start = self.start.weights
        between = {n: start[n].lerp(end, share) if end.is_floating_point() else end for n, end in last.items()}
        self._load(between)
        return Candidate(step, score(), between, share)

    def _beats_start(self, candidate: Candidate) -> bool:
        return self.start is not None and candidate.scores.score - self.start.scores.score > self._noise(candidate)

    def _noise(self, candidate: Candidate) -> float:
        """The gain that chance could give the best of so many candidates: a paired t-test, Bonferroni-corrected."""
        from scipy.stats import t

        assert self.start is not None
        after, before = candidate.scores.by_image, self.start.scores.by_image
        if not len(after):
            return 0.0
        # One more image that gains nothing, so that two or three which happen to agree are not taken as certain.
        gains = torch.cat([after - before if len(after) == len(before) else after, after.new_zeros(1)])
        critical = t.isf(_FALSE_ALARMS / (self._validations + len(SHARES)), df=len(after))
        return float(critical * gains.std().item() / math.sqrt(len(after)))

    def _copy(self) -> dict[str, Tensor]:
        return {name: weight.to("cpu", copy=True) for name, weight in self._live.items()}

    def _load(self, weights: dict[str, Tensor]) -> None:
        for name, weight in weights.items():
            self._live[name].copy_(weight)


def verdict(kept: dict[str, Any]) -> str:
    """A sentence or two on what `Selection.choose` returned."""
    what, form, sign = ("mean recall", ".1%", 1) if kept["metric"] == "mean_recall" else ("loss", ".3f", -1)
    start, best, noise = (format(value, form) for value in (sign * kept["start"], sign * kept["best"], kept["noise"]))
    if not kept["step"]:
        needed = f", and a gain of less than {noise} could be chance" if kept["best"] > kept["start"] else ""
        return (
            f"Training did not clearly beat the starting weights, so they are kept. Their validation {what} is "
            f"{start}. The best trained weights had {best}{needed}."
        )
    way = "of" if kept["share"] == 1 else f"{kept['share']:.0%} of the way from the start to"
    return f"Kept the weights {way} step {kept['step']}. The validation {what} went from {start} to {best}."
