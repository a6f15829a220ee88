"""The tasks for one tower: their pairs, losses and gradients."""

import copy
import shutil
from collections import Counter

import pytest
import torch
import transformers
from stepping import TEXT_TASKS, gradients, prepared_task
from support import TINY_BERT, assert_same_weights, metrics, one_tower, stories

import vtssl
from vtssl.data.images.decoding import StoredImage
from vtssl.data.records import Records, document
from vtssl.data.sampling.samplers import Sample, SentencePairSampler, SentenceSampler
from vtssl.errors import InputError
from vtssl.network.heads.predictor import IGNORED
from vtssl.network.starting import starting_model
from vtssl.network.towers.tokenizer import Tokenizer, learn_tokenizer
from vtssl.tasks.base import task_of
from vtssl.tasks.language import MaskingCollator
from vtssl.training.loader import Loader
from vtssl.training.optimizer import build_optimizer

NO_BERT_OPTIONS = dict.fromkeys(TINY_BERT)
OTHERS = {
    "roberta": {},
    "albert": {"embedding_size": 8},
    "distilbert": NO_BERT_OPTIONS | {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2},
    "llama": dict.fromkeys(("n_embd", "n_layer", "n_head")) | TINY_BERT | {"num_key_value_heads": 2, "head_dim": 8},
}


def whole_network(model):
    """transformers' own model, with the same weights."""
    network = type(model.task.head.network)(model.text_tower.plain_config()).double().eval()
    body = model.text_tower.backbone.state_dict(prefix=f"{network.base_model_prefix}.")
    assert not network.load_state_dict(body | model.task.head.network.state_dict(), strict=False).missing_keys
    return network


@pytest.mark.parametrize("micro_batch", [None, 3, 1])
@pytest.mark.parametrize(
    ("pairs", "architecture"),
    [
        ("masked_tokens", "bert"),
        ("masked_tokens", "roberta"),
        ("masked_tokens", "distilbert"),
        ("next_sentence", "bert"),
        ("sentence_order", "albert"),
        ("next_token", "gpt2"),
        ("next_token", "llama"),
    ],
)
def test_loss_and_gradient_equal_transformers_own(pairs, architecture, micro_batch):
    options = {f"text.options.{name}": value for name, value in OTHERS.get(architecture, {}).items()}
    step, batch = prepared_task(pairs, {"text.name": architecture, "train.micro_batch_size": micro_batch} | options)
    model, network = step.module.model, whole_network(step.module.model)
    labels = {"labels": batch.s["forward"]}
    if pairs == "next_token":
        labels["labels"] = batch.x["input_ids"].where(batch.x["attention_mask"].bool(), IGNORED)
    if "sentences" in batch.s:
        labels["next_sentence_label" if architecture == "bert" else "sentence_order_label"] = batch.s["sentences"]
    expected = network(**batch.x, **labels).loss
    expected.backward()
    assert len({int(row) for row in (batch.s["forward"] != IGNORED).sum(dim=1)}) > 1
    # transformers computes a causal loss in float32.
    assert step.backward(batch, 0)["loss"].item() == pytest.approx(expected.item(), rel=1e-6)
    theirs = dict(network.base_model.named_parameters())
    for name, parameter in model.text_tower.backbone.named_parameters():
        if parameter.requires_grad:
            torch.testing.assert_close(parameter.grad, theirs[name].grad, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("pairs", TEXT_TASKS)
def test_micro_batches_leave_every_gradient_as_it_is(pairs):
    (whole, batch), (split, _) = prepared_task(pairs), prepared_task(pairs, {"train.micro_batch_size": 2})
    torch.testing.assert_close(split.backward(batch, 0), whole.backward(batch, 0))
    torch.testing.assert_close(gradients(split), gradients(whole))


def test_a_batch_with_no_target_changes_nothing_and_is_finite():
    step, batch = prepared_task("masked_tokens")
    assert step.backward(batch._replace(s={"forward": batch.s["forward"].fill_(IGNORED)}), 0)["loss"] == 0
    assert not any(gradient.any() for gradient in gradients(step).values())


def test_masking_shares():
    sentences = [sentence for _, text in stories(4000) for sentence in text]
    tokenizer = Tokenizer(learn_tokenizer(sentences, 400), 32)
    masking, special = MaskingCollator(tokenizer, 0.15), torch.tensor(tokenizer.inner.all_special_ids)
    torch.manual_seed(0)
    x, s, *_ = masking.collate([masking.make(Sample(None, [sentence], 0)) for sentence in sentences])
    original, chosen = tokenizer(sentences)["input_ids"], s["forward"] != IGNORED
    ordinary, shown = ~torch.isin(original, special), x["input_ids"][chosen]
    assert not (chosen & ~ordinary).any()
    assert torch.equal(s["forward"][chosen], original[chosen])
    assert torch.equal(x["input_ids"][~chosen], original[~chosen])
    assert chosen.sum() / ordinary.sum() == pytest.approx(0.15, abs=0.005)
    masked, kept = shown == tokenizer.inner.mask_token_id, shown == original[chosen]
    shares = [part.float().mean().item() for part in (masked, ~masked & ~kept, kept)]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.012)
    assert not torch.isin(shown[~masked], special).any()


def numbered(*lengths):
    return Records("text", (document([f"{d} {s}" for s in range(n)], (), str(d)) for d, n in enumerate(lengths)))


def test_an_epoch_shows_each_sentence_and_each_pair_once():
    records = numbered(2, 5, 3)
    sentences, pairs = SentenceSampler(records, 2, 0), SentencePairSampler(records, 2, 0)
    assert [sentences.sample(row, 0).captions[0] for row in range(sentences.epoch_size)] == list(records.captions)
    assert [sentences.record_of(row) for row in range(10)] == [0, 0, 1, 1, 1, 1, 1, 2, 2, 2]
    draws = [pairs.sample(row, epoch).captions for epoch in range(50) for row in range(pairs.epoch_size)]
    firsts = ["0 0", "1 0", "1 1", "1 2", "1 3", "2 0", "2 1"]
    assert Counter(first for first, _, _ in draws) == dict.fromkeys(firsts, 50)
    assert all(second == f"{first[0]} {int(first[2]) + 1}" and other[0] != first[0] for first, second, other in draws)
    assert {other for _, _, other in draws} == {second for _, second, _ in draws}


@pytest.mark.parametrize("pairs", ["next_sentence", "sentence_order"])
def test_half_of_the_pairs_are_wrong_in_the_tasks_own_way(pairs):
    records = numbered(*[4] * 9)
    config = one_tower("mlm", None, "unused", {"data.pairs": pairs})
    model = starting_model(config, records.captions)
    collator = task_of(config).collator(model, True, {})
    wrong = []
    for (x, s, *_), _ in Loader(SentencePairSampler(records, 20, 0), collator, range(20), 0, 0).batches(range(20)):
        ids = x["input_ids"].where(s["forward"] == IGNORED, s["forward"])
        for row, segments, is_wrong in zip(ids, x["token_type_ids"], s["sentences"].tolist(), strict=True):
            halves = (model.text_tower.tokenizer.inner.decode(row[segments == half], True) for half in (0, 1))
            (first, place), (second, next_place) = (map(int, half.split()) for half in halves)
            if is_wrong and pairs == "next_sentence":
                assert first != second
            else:
                assert (second, next_place - place) == (first, -1 if is_wrong else 1)
            wrong.append(is_wrong)
    assert sum(wrong) / len(wrong) == pytest.approx(0.5, abs=0.07)


def test_an_image_takes_its_four_turns_and_the_tower_sees_them(scenes):
    config = one_tower("rotation", None, "unused")
    model, seen = starting_model(config, ()), []
    collator = task_of(config).collator(model, False, {})
    file = min((scenes / "val2017").iterdir())
    x, s, *_ = collator.collate(
        [collator.make(Sample(StoredImage(file.name, str(file.parent)), (), epoch)) for epoch in range(4)]
    )
    model.image_tower.register_forward_pre_hook(lambda _, inputs: seen.extend(inputs[0]))
    model.task(model.image_tower, x, s)
    assert sorted(s["forward"].tolist()) == [0, 1, 2, 3]
    for pixels, turns in zip(seen, s["forward"].tolist(), strict=True):
        assert torch.equal(pixels.rot90(-turns, (1, 2)), x[0])


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("mlm", {"data.pairs": "sentence_order"}),
        ("causal-lm", {"text.dropout": 0.1}),
        ("rotation", {}),
        ("finetune", {}),
    ],
)
def test_a_resumed_run_with_workers_ends_as_the_unbroken_one(preset, changes, scenes, tmp_path):
    changes = changes | {"train.checkpoint_every": 2, "train.micro_batch_size": 8}
    whole = vtssl.pretrain(one_tower(preset, scenes, tmp_path / "whole", changes))
    broken = shutil.copytree(whole, tmp_path / "broken")
    for folder in (broken / "model", max((broken / "checkpoints").iterdir())):
        shutil.rmtree(folder)
    vtssl.pretrain(one_tower(preset, scenes, broken, changes | {"data.workers": 1}))
    assert_same_weights(whole, broken)
    assert metrics(broken)[-1]["val_loss"] == metrics(whole)[-1]["val_loss"]


@pytest.mark.parametrize("preset", ["mlm", "causal-lm", "rotation", "finetune", "finetune-text"])
def test_half_precision_gives_nearly_the_same_loss(preset, scenes, tmp_path):
    runs = (
        one_tower(preset, scenes, tmp_path / kind, {"train.precision": kind, "train.steps": 1})
        for kind in ("fp32", "bf16")
    )
    full, half = (metrics(vtssl.pretrain(config))[0] for config in runs)
    assert half["loss"] == pytest.approx(full["loss"], rel=0.03)
    assert half["gradient_norm"] != full["gradient_norm"]


def test_a_published_head_is_loaded_and_stays_tied(tmp_path, corpus):
    vocabulary = learn_tokenizer(corpus.read_text().splitlines(), 400)
    published = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(vocabulary), **TINY_BERT))
    for part in (published, vocabulary):
        part.save_pretrained(tmp_path / "bert")
    settings = {"text.name": tmp_path / "bert", "data.train": corpus, "train.steps": 0, "out": tmp_path / "run"}
    model = vtssl.load(vtssl.pretrain(vtssl.Config.load("mlm", settings)))
    torch.testing.assert_close(model.task.head.network.cls.state_dict(), published.cls.state_dict())
    for each in (model, copy.deepcopy(model)):
        assert (
            each.task.head.network.cls.predictions.decoder.weight
            is each.text_tower.backbone.get_input_embeddings().weight
        )


@pytest.mark.parametrize(
    ("preset", "changes", "message"),
    [
        ("mlm", {"data.pairs": "next_token"}, "cannot see ahead"),
        ("causal-lm", {"data.pairs": "masked_tokens"}, "such as BERT"),
        ("mlm", {"data.pairs": "next_sentence", "text.name": "roberta"}, "a BERT or an ALBERT"),
        ("mlm", {"objective.contrastive": 1}, "Start from --config mlm"),
        ("finetune", {"text.name": "bert"}, "--config finetune-text"),
        ("rotation", {"text.name": "bert"}, "has no text tower"),
        ("mlm", {"image.name": "resnet18"}, "has no image tower"),
        ("finetune-text", {}, "needs labels"),
        ("rotation", {"data.format": "text"}, "needs images"),
        ("mlm", {"information.every": 1}, "vtssl.information"),
    ],
)
def test_what_cannot_be_learned_is_refused(preset, changes, message, corpus, tmp_path):
    with pytest.raises(InputError, match=message):
        vtssl.pretrain(one_tower(preset, corpus, tmp_path, changes))


def test_a_published_head_learns_at_its_towers_rate_and_its_new_parts_at_the_full_one(tmp_path, corpus):
    tokenizer = learn_tokenizer(corpus.read_text().splitlines(), 400)
    for part in (
        transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=len(tokenizer), **TINY_BERT)),
        tokenizer,
    ):
        part.save_pretrained(tmp_path / "bert")
    settings = {"text.name": tmp_path / "bert", "text.lr_scale": 0.03, "data.pairs": "next_sentence", "train.steps": 0}
    config = vtssl.Config.load("mlm", settings | {"data.train": corpus, "out": tmp_path / "run"})
    groups = build_optimizer(vtssl.load(vtssl.pretrain(config)), config).param_groups
    scales = {name.removeprefix("task.head.network.cls."): g["lr_scale"] for g in groups for name in g["param_names"]}
    assert (scales["predictions.transform.dense.weight"], scales["seq_relationship.weight"]) == (0.03, 1)
