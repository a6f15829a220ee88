import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression

import vtssl
from vtssl.evaluation import gallery, retrieval
from vtssl.evaluation.metrics import average_precisions, multi_label_metrics, single_label_metrics
from vtssl.evaluation.probe_fitting import fit_probe


def test_multi_label_metrics_match_a_case_worked_by_hand():
    labels = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0]], dtype=bool)
    logits = np.array([[3, -1, -5], [1, 2, -6], [-2, 4, -7]], dtype=float)
    assert multi_label_metrics(labels, logits) == pytest.approx(
        {
            # Of 4 x 5 couples of a positive and a negative, only -2 is outranked, by 1 and by -1.
            "micro_roc_auc": 18 / 20,
            # Three of four positives and four of five negatives are on their side of zero.
            "micro_roc_auc_thresholded": (3 / 4 + 4 / 5) / 2,
            "hamming_loss": 2 / 9,
            "subset_accuracy": 1 / 3,
            # The first class's positives rank first and third. The last class has none, and is left out.
            "mean_average_precision": ((1 + 2 / 3) / 2 + 1) / 2,
        }
    )
    assert average_precisions(labels, logits) == pytest.approx([5 / 6, 1, None])


def test_top1_counts_the_highest_logit():
    labels = np.eye(3, dtype=bool)
    assert single_label_metrics(labels, np.array([[-1, -2, -3], [5, 4, 0], [0, 1, 2]])) == {"top1": 2 / 3}


@pytest.mark.parametrize("scores_at_once", [1, 7, 1000])
def test_ranks_match_a_case_worked_by_hand_in_any_chunks(monkeypatch, scores_at_once):
    monkeypatch.setattr(gallery, "_SCORES_AT_ONCE", scores_at_once)
    # With the images on the axes, a text's coordinates are its scores.
    texts = torch.tensor([[9.0, 1, 0], [2, 8, 3], [4, 5, 0], [1, 7, 6]])
    pairs = torch.tensor([[0, 0], [0, 1], [1, 2], [2, 3]])
    ranks = gallery.retrieval_ranks(torch.eye(3), texts, pairs)
    assert ranks["text_to_image"].tolist() == [0, 2, 0, 1]
    assert ranks["image_to_text"].tolist() == [0, 2, 0]
    found = recalls(ranks)
    assert (found["text_to_image_r1"], found["image_to_text_r1"], found["image_to_text_r5"]) == (0.5, 2 / 3, 1)


def test_a_collapsed_model_retrieves_nothing():
    ranks = gallery.retrieval_ranks(torch.ones(20, 2), torch.ones(20, 2), torch.arange(20)[:, None].repeat(1, 2))
    assert set(recalls(ranks).values()) == {0}


def test_a_caption_that_two_images_share_is_right_for_both():
    ranks = gallery.retrieval_ranks(torch.eye(2), torch.tensor([[2.0, 1]]), torch.tensor([[0, 0], [1, 0]]))
    assert ranks["text_to_image"].tolist() == ranks["image_to_text"].tolist() == [0, 0]


def problem(rows, width, noise, exclusive=False):
    generator = torch.Generator().manual_seed(0)
    hidden = torch.randn(rows, width, generator=generator)
    scores = hidden[:, :4] + noise * torch.randn(rows, 4, generator=generator)
    labels = scores == scores.amax(dim=1, keepdim=True) if exclusive else scores > torch.tensor([0, 0.5, 1, 1.5])
    return 50 + 7 * hidden @ torch.randn(width, width, generator=generator), labels


@pytest.mark.parametrize("penalty", [1e-4, 0.1])
@pytest.mark.parametrize("exclusive", [False, True])
def test_the_probe_reaches_scikit_learns_optimum(exclusive, penalty):
    features, labels = problem(400, 12, 1, exclusive)
    centred = (features - features.mean(dim=0)).double().numpy()
    scaled = centred / centred.std()
    reference = LogisticRegression(C=1 / (penalty * len(features)), solver="newton-cholesky", tol=1e-10)
    logits = fit_probe(features, labels, exclusive, penalty, seed=0)(features)
    if exclusive:
        ours, theirs = logits.softmax(dim=1), reference.fit(scaled, labels.int().argmax(dim=1)).predict_proba(scaled)
    else:
        ours = logits.sigmoid()
        theirs = np.stack([reference.fit(scaled, y).predict_proba(scaled)[:, 1] for y in labels.T], axis=1)
    np.testing.assert_allclose(ours, theirs, atol=1e-3)


def test_noisier_labels_get_a_higher_penalty():
    clean, noisy = (fit_probe(*problem(300, 40, noise), False, None, seed=0).penalty for noise in (0, 20))
    assert clean < 0.01 < noisy


def test_constant_features_and_constant_classes_give_the_class_frequencies():
    labels = torch.tensor([[True, False, True]] * 30 + [[False, False, True]] * 10)
    chances = fit_probe(torch.ones(40, 3), labels, False, None, seed=0)(torch.ones(1, 3)).sigmoid()
    assert chances[0].tolist() == pytest.approx([0.75, 0, 1], abs=0.02)


def test_too_few_images_to_choose_a_penalty_are_refused():
    with pytest.raises(vtssl.Error, match=r"Set --probe\.penalty"):
        fit_probe(torch.eye(3), torch.eye(3, dtype=torch.bool), True, None, seed=0)


def recalls(ranks):
    return {
        f"{way}_r{k}": (found < k).double().mean().item() for way, found in ranks.items() for k in retrieval.RECALL_AT
    }
