"""`train.keep` and `train.patience`: which weights become the model, and when to stop looking for better ones."""

import itertools
import math
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vtssl.network.model import Model
from vtssl.runtime.sharded import like
from vtssl.settings.sections import Train
from vtssl.training.recall import Scores

# The shares of the way from the starting weights to the last ones that are tried (WiSE-FT, Wortsman et al., 2022).
SHARES = (0.25, 0.5, 0.75)
# How often a run that has learned nothing may seem to beat its start.
_FALSE_ALARMS = 0.05
# Validation sets these, whether or not they train.
_SCALARS = ("log_temperature", "logit_bias")


class Candidate(NamedTuple):
    step: int
    scores: Scores
    weights: dict[str, Tensor]
    share: float = 1.0


class Selection:
    """Follows the validations of all of a run's stages. It is checkpointed, so a resumed run chooses the same."""

    def __init__(self, model: Model) -> None:
        self._model, self._settings, self._names = model, Train(), list[str]()
        self._validation_set = self._scored_on = ""
        self.start: Candidate | None = None
        self.best: Candidate | None = None
        """Of the present stage."""
        self.kept: Candidate | None = None
        """What an earlier stage chose, or the run before it was extended. Only something better takes its place."""
        self._about_fit: dict[str, Any] = {}
        self._validations = self._since_best = 0
        self.is_owed = False
        """Whether a signal cut off a validation, which a resumed run must then make first."""

    @property
    def keeps_best(self) -> bool:
        return self._settings.keep == "best"

    @property
    def steers(self) -> bool:
        return self.keeps_best or self._settings.patience is not None

    @property
    def is_out_of_patience(self) -> bool:
        return self._settings.patience is not None and self._since_best >= self._settings.patience

    def follow(self, settings: Train, validation_set: str = "", names: Collection[str] | None = None) -> None:
        """Begins a stage that changes the weights `names`, or else those that train. Only those are copied.

        `validation_set` is the identity of the data that gives the scores.
        """
        self._settings, self._validation_set = settings, validation_set
        state, weights = self._model.state_dict(), dict(self._model.named_parameters(remove_duplicate=False))
        if names is None:
            names = {name for name in state if name not in weights or weights[name].requires_grad}
        followed = {*names, *_SCALARS, *self._names} if self.keeps_best else ()
        self._names = [name for name in state if name in followed]
        self._fill_in()

    def go_on(self) -> bool:
        """Before a stage that trains, loads the last one's best weights, or the start if they are no better.

        Returns whether they are the start. A fitted head is passed over, since training from it ends lower.
        """
        if self.start is None:
            return False
        trained = [own for own in (self.best, self.kept) if own and own.step]
        self._load((best := max([self.start, *trained], key=_score)).weights)
        self.best, self._since_best = None, 0
        return best is self.start

    def begin(self, scores: Scores) -> None:
        self.start, self._scored_on = Candidate(0, scores, self._copy()), self._validation_set

    def offer(self, scores: Scores, about: dict[str, Any]) -> None:
        """The weights of now were fitted with no steps, and other data than the validation set has proven them."""
        self.kept, self._about_fit = Candidate(0, scores, self._copy()), about

    def rescore(self, score: Callable[[], Scores], score_start: Callable[[], Scores] | None = None) -> None:
        """Scores on other images cannot be compared with the coming ones, so those are made again."""
        if self.start is None or self._scored_on == self._validation_set:
            return
        last, self._scored_on = self._copy(), self._validation_set
        for name, held in self._held().items():
            self._load(held.weights)
            setattr(self, name, held._replace(scores=((name == "start" and score_start) or score)()))
        self._load(last)
        if self.kept and _score(self.kept) < _score(self.start):
            self.kept = None

    def resume(self, step: int, chosen: dict[str, Any], score: Callable[[], Scores]) -> bool:
        """Goes on from the checkpoint of `step`. `chosen` is what `choose` returned if the run has ended before.

        Returns whether those chosen weights, or better ones, are still among the candidates.
        """
        if self.start is None:
            return not (self.keeps_best and chosen.get("step"))
        wanted = chosen.get("step", 0), chosen.get("share", 1.0)
        found = next((held for held in self._held().values() if (held.step, held.share) == wanted), None)
        if found is None and wanted[0] == step:
            found = self._between(last := self._copy(), *wanted, score)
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

    def choose(self, step: int, score: Callable[[], Scores] | None = None) -> dict[str, Any]:
        """Leaves the chosen weights in the model, and says what they are.

        `score` validates the model as it is. With it, weights between the start and those of now are tried too.
        """
        if self.start is None:
            return {"step": step, "share": 1.0, "since_best": self._since_best} if self.steers else {}
        last = self._copy()
        mixes = (self._between(last, step, share, score) for share in SHARES) if score else ()
        self.best = max(itertools.chain(filter(None, [self.best]), mixes), key=_score, default=None)
        best = max(filter(None, [self.kept, self.best]), key=_score, default=self.start)
        noise = self._noise(best)
        # What was kept has passed the test before, and more validations since then are no evidence against it.
        if self._beats_start(best):
            self.kept = best
        kept = self.kept or self.start
        self._load(kept.weights)
        about = {"step": kept.step, "share": kept.share, "score": kept.scores.score, "since_best": self._since_best}
        about |= {"groups": len(self.start.scores.by_group)} | (self._about_fit if self.kept and not kept.step else {})
        return about | {"start": self.start.scores.score, "best": (self.kept or best).scores.score, "noise": noise}

    def state_dict(self) -> dict[str, Any]:
        state: dict[str, Any] = {"validations": self._validations, "since_best": self._since_best, "owed": self.is_owed}
        state |= {"scored_on": self._scored_on, "about_fit": self._about_fit}
        for name, held in self._held().items():
            state |= {name: [held.step, held.scores.score, held.share], f"{name}_by_image": held.scores.by_group}
            state |= {f"{name}:{key}": weight for key, weight in held.weights.items()}
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._validations, self._since_best, self.is_owed = state["validations"], state["since_best"], state["owed"]
        self._scored_on, self._about_fit = state["scored_on"], state["about_fit"]
        for name in state.keys() & {"start", "best", "kept"}:
            weights = {key: state[f"{name}:{key}"] for key in self._names if f"{name}:{key}" in state}
            step, score, share = state[name]
            setattr(self, name, Candidate(step, Scores(score, state[f"{name}_by_image"], {}), weights, share))
        self._fill_in()

    def _fill_in(self) -> None:
        """A weight that no stage has changed yet is the same in every candidate. Each is sharded as the model is."""
        now = self._copy([name for name in self._names if name not in self.start.weights]) if self.start else {}
        live = self._model.state_dict()
        for name, held in self._held().items():
            weights = {key: like(own, live.get(key, own)).to("cpu") for key, own in held.weights.items()}
            setattr(self, name, held._replace(weights=now | weights))

    def _held(self) -> dict[str, Candidate]:
        candidates = {"start": self.start, "best": self.best, "kept": self.kept}
        return {name: held for name, held in candidates.items() if held}

    def _between(self, last: dict[str, Tensor], step: int, share: float, score: Callable[[], Scores]) -> Candidate:
        assert self.start is not None
        start = self.start.weights
        between = {n: start[n].lerp(end, share) if end.is_floating_point() else end for n, end in last.items()}
        self._load(between)
        return Candidate(step, score(), self._copy(), share)

    def _beats_start(self, candidate: Candidate) -> bool:
        return self.start is not None and candidate.scores.score - self.start.scores.score > self._noise(candidate)

    def _noise(self, candidate: Candidate) -> float:
        """The gain that chance could give the best of so many candidates, by a paired t-test.

        Once a gain has been proven on this data, a candidate that beats that one needs only a standard error.
        """
        assert self.start is not None
        after, before = candidate.scores.by_group, self.start.scores.by_group
        if not len(after):
            return 0.0
        # One more group that gains nothing, so that two or three which happen to agree are not taken as certain.
        gains = torch.cat([after - before if len(after) == len(before) else after, after.new_zeros(1)])
        critical = 1 if self.kept else critical_t(self._validations + len(SHARES), len(after))
        return float(critical * gains.std().item() / math.sqrt(len(after)))

    def _copy(self, names: Collection[str] | None = None) -> dict[str, Tensor]:
        live = self._model.state_dict()
        return {name: live[name].to("cpu", copy=True) for name in (self._names if names is None else names)}

    def _load(self, weights: dict[str, Tensor]) -> None:
        live = self._model.state_dict()
        for name, weight in weights.items():
            live[name].copy_(like(weight, live[name]))


def critical_t(candidates: int, groups: int) -> float:
    """One-sided, with a Bonferroni correction."""
    from scipy.stats import t

    return float(t.isf(_FALSE_ALARMS / candidates, df=groups))


def _score(candidate: Candidate) -> float:
    return candidate.scores.score
