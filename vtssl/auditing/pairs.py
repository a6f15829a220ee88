"""How likely each caption is to belong to another image. No pair is judged by weights that were fitted to it."""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import expit, logit
from sklearn.linear_model import LogisticRegression

from vtssl.auditing.samples import FOLDS, SEED, blocks, folds_of, some, unit
from vtssl.auditing.spaces import Pairs, Space, Spaces

_REFERENCES = 1024
# In standard deviations of the similarity of random pairs.
_TEMPERATURE = 0.33
_FEWEST_TO_SCALE = 20
_MOST_RANDOM_PAIRS, _MOST_SUGGESTIONS = 4000, 500
_FEWEST_TO_COUNT, _ROUNDS = 30, 10


class PairVerdicts(NamedTuple):
    wrong: np.ndarray
    """The probability that each pair is wrong."""
    order: np.ndarray
    """The pairs, the worst first."""
    better: dict[int, int]
    """For the worst pairs, a text that fits their image better."""
    beaten: np.ndarray
    """For each pair, the share of random pairs that fit worse. It is uniform among the wrong ones."""

    @property
    def share(self) -> float:
        return _wrong_share(self.beaten)

    @property
    def least_share(self) -> float:
        """Two standard errors lower."""
        return self.share - 2 * (3 * self.share / len(self.beaten)) ** 0.5

    @property
    def is_blind(self) -> bool:
        """Whether the pairs fit hardly better than random ones."""
        return bool(np.median(self.beaten) < 0.6)

    @property
    def is_sharp(self) -> bool:
        """Whether the pairs that fit badly are likely to be wrong, and not just beyond the model.

        A weak model's misfits thin out towards the worst end, whereas wrong pairs are as many there as anywhere.
        """
        median, upper_quartile = np.percentile(self.beaten, [50, 75])
        worst, next_worst = np.histogram(self.beaten, [0, 0.25, 0.5])[0]
        return bool(median >= 0.95 or (upper_quartile >= 0.9 and worst >= 0.65 * next_worst))

    def verdict(self) -> str:
        if len(self.wrong) < _FEWEST_TO_COUNT:
            return f"{len(self.wrong)} pairs are too few to say how many are wrong, so go by their order."
        if self.is_blind:
            return (
                "The captions fit their own images hardly better than other images. Either most are on the wrong "
                "row, or the model does not know such images or this language. Do not trust this order."
            )
        if not self.is_sharp:
            return (
                f"Up to {self.share:.0%} of {len(self.wrong):,} pairs fit no better than random ones. They may be "
                "wrong, or the model may not know such images well, so look at the first few."
            )
        return (
            f"Of {len(self.wrong):,} pairs, about {self.share:.0%} fit no better than random ones, and "
            f"{(self.wrong > 0.5).sum():,} are more likely wrong than right."
        )


def judge_pairs(pairs: Pairs, suggest: bool = True) -> PairVerdicts:
    """Each fold is scored in a space that was fitted to the others, beside random pairs that show what wrong is."""
    spaces, folds = Spaces(pairs), folds_of(pairs.groups[pairs.image_of])
    judges, fits, random = {}, np.zeros((len(folds), 3)), []
    for fold in range(FOLDS):
        if len(own := np.flatnonzero(folds == fold)):
            judges[fold] = judge = _Judge(spaces.fitted_to(np.flatnonzero(folds != fold)), pairs)
            fits[own] = judge.fits(own, pairs.image_of[own], pairs.text_of[own])
            rows, others = _random_pairs(pairs, own)
            other_text = judge.fits(rows, pairs.image_of[rows], pairs.text_of[others])
            other_image = judge.fits(rows, pairs.image_of[others], pairs.text_of[rows])
            random.append(np.column_stack([other_text[:, :2], other_image[:, 2]]))
    fit, null = _standardised(fits, np.concatenate(random))
    order = fit.argsort(kind="stable")
    beaten = (null.searchsorted(fit, "left") + null.searchsorted(fit, "right")) / 2 / len(null)
    better: dict[int, int] = {}
    for fold, judge in judges.items() if suggest else ():
        worst = order[:_MOST_SUGGESTIONS]
        better |= judge.better(worst[folds[worst] == fold])
    return PairVerdicts(_probabilities(fit, null, _wrong_share(beaten)), order, better, beaten)


def _random_pairs(pairs: Pairs, fold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Rows of a fold, and for each one of another image. Those that the fit has seen would score differently."""
    images = pairs.image_of
    donors = fold if np.ptp(images[fold]) else np.arange(len(images))
    rng = np.random.default_rng(SEED)
    rows, others = (rng.choice(own, _MOST_RANDOM_PAIRS // FOLDS) for own in (fold, donors))
    differ = (images[rows] != images[others]) | (np.ptp(images) == 0)
    return rows[differ], others[differ]


def _standardised(fits: np.ndarray, random: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each pair's worst fit and the random pairs' sorted ones, on a scale on which all kinds of mistake are alike."""
    pooled = random[~np.isnan(random)]
    kinds = [own if len(own := kind[~np.isnan(kind)]) >= _FEWEST_TO_SCALE else pooled for kind in random.T]
    middle, spread = np.array([(np.median(kind), max(kind.std(), 1e-3)) for kind in kinds]).T
    null = (random - middle) / spread
    return np.nanmin((fits - middle) / spread, axis=1), np.sort(null[~np.isnan(null)])


def _wrong_share(beaten: np.ndarray) -> float:
    """A third of the wrong pairs lie among the worst third of random ones (Storey, 2002). So do a few right ones."""
    return min(1.0, 3 * float(np.mean(beaten <= 1 / 3)))


def _probabilities(fit: np.ndarray, null: np.ndarray, share: float) -> np.ndarray:
    """A logistic curve that tells wrong pairs from right ones. It changes no pair's place in the order."""
    share = float(np.clip(share, 1 / (len(fit) + 2), 0.9))
    real = some(fit, _MOST_RANDOM_PAIRS)
    values, is_wrong = np.concatenate([real, null])[:, None], np.arange(len(real) + len(null)) >= len(real)
    # The random pairs stand for the wrong ones, and the real ones for the right ones, as far as they are likely to be.
    right = np.ones(len(real))
    for _ in range(_ROUNDS):
        weights = np.concatenate([right / right.mean(), np.full(len(null), len(real) / len(null))])
        line = LogisticRegression().fit(values, is_wrong, weights)
        slope, offset = min(line.coef_.item(), 0), line.intercept_.item() + logit(share)
        right = expit(-slope * real - offset).clip(1e-9)
    return expit(slope * fit + offset)


class _Judge:
    """A fit is the pointwise mutual information of an image and a caption: how much likelier they are together.

    Unlike a cosine, it does not hold it against a vague caption or a dark image that they fit nothing well.
    """

    def __init__(self, space: Space, pairs: Pairs) -> None:
        self._space, self._pairs = space, pairs
        self._images = space.images(some(pairs.image_of, _REFERENCES))
        self._texts = space.texts(some(pairs.text_of, _REFERENCES))
        self._scale = 1 / (_TEMPERATURE * max(float((self._images @ self._texts.T).std()), 1e-3))
        ones = np.ones(len(pairs.image_of), np.float32)
        self._captions = csr_array((ones, (pairs.image_of, pairs.text_of)), (len(pairs.images), len(pairs.texts)))

    def fits(self, rows: np.ndarray, images: np.ndarray, texts: np.ndarray) -> np.ndarray:
        """Of these pairs, if each had the one of `images` and of `texts` in place of its own.

        The columns are for an image's only caption, for one of several, and for all of those together. One caption may
        have strayed, which the others help to show. Or all are of another image, and agree. NaN does not apply.
        """
        found, space, pairs = np.full((len(rows), 3), np.nan), self._space, self._pairs
        for block in blocks(len(rows), 4 * _REFERENCES):
            x, s = space.images(images[block]), space.texts(texts[block])
            captions = self._captions[pairs.image_of[rows[block]]]
            several = captions.sum(axis=1) > 1
            found[block][~several, 0] = self._information(x[~several], s[~several])
            if several.any():
                x, s, used = x[several], s[several], np.unique(captions.indices)
                others = (captions[:, used] @ space.texts(used) - space.texts(pairs.text_of[rows[block]]))[several]
                found[block][several, 1] = self._information(unit(x + unit(others)), s)
                found[block][several, 2] = self._information(x, unit(others + s))
        return found

    def _information(self, x: np.ndarray, s: np.ndarray) -> np.ndarray:
        return (
            self._scale * np.einsum("ij,ij->i", x, s) - (self._usual(x, self._texts) + self._usual(s, self._images)) / 2
        )

    def _usual(self, z: np.ndarray, references: np.ndarray) -> np.ndarray:
        scores = self._scale * (z @ references.T)
        highest = scores.max(axis=1)
        return highest + np.log(np.exp(scores - highest[:, None]).mean(axis=1))

    def better(self, rows: np.ndarray) -> dict[int, int]:
        """The text that fits the image of each pair best, if it does so clearly better than its own."""
        if not len(rows):
            return {}
        pairs, x = self._pairs, self._space.images(self._pairs.image_of[rows])
        best, score = np.zeros(len(rows), np.int64), np.full(len(rows), -np.inf)
        for block in blocks(len(pairs.texts), 4 * _REFERENCES):
            scores = x @ self._space.texts(np.arange(len(pairs.texts))[block]).T
            highest = scores.max(axis=1)
            best = np.where(highest > score, block.start + scores.argmax(axis=1), best)
            score = np.maximum(score, highest)
        new, old = (self._information(x, self._space.texts(texts)) for texts in (best, pairs.text_of[rows]))
        is_better = new > old + 1
        return dict(zip(rows[is_better].tolist(), best[is_better].tolist(), strict=True))
