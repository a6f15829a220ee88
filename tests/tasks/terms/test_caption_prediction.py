import pytest
import torch
from stepping import CAPTIONS, DECODER, EXACT, OBJECTIVES, ROWS, gradients, prepared

from vtssl.network.heads.caption_decoder import CaptionTargets
from vtssl.network.towers.tokenizer import learn_tokenizer

ALONE = EXACT | DECODER | {"objective.contrastive": 0, "objective.inverse": 0}


def transcription(model, pixels, captions_of, grid):
    """Eq. 2 a token at a time: each is predicted from its image and a prefix, with no padding and no mask."""
    decoder, tower, nats = model.caption_decoder, model.image_tower, []
    tokenizer = decoder.targets.tokenizer
    for image, captions in zip(pixels, captions_of, strict=True):
        if grid:
            seen = tower.backbone.forward_features(tower.normalize(image[None]))[0].flatten(1).T
        else:
            seen = tower(image[None])
        seen = (seen - seen.mean(1, keepdim=True)) / (seen.var(1, correction=0, keepdim=True) + 1e-5).sqrt()
        seen = seen @ decoder.image_map.weight.T + decoder.image_map.bias
        for ids in tokenizer(captions)["input_ids"]:  # From [CLS] to [SEP].
            for place in range(1, len(ids)):
                logits = decoder.network(torch.tensor([ids[:place]]), encoder_hidden_states=seen[None]).logits[0, -1]
                nats.append(logits.logsumexp(0) - logits[ids[place]])
    return torch.stack(nats).mean()


@pytest.mark.parametrize(("input", "each"), [("features", 1), ("features", 3), ("grid", 1)])
def test_the_loss_and_its_gradient_equal_a_float64_transcription(input, each):
    changes = ALONE | {"decoder.input": input, "data.image_size": 64, "data.captions_per_image": each}
    (step, batch), (plain, _) = prepared(changes | {"train.micro_batch_size": 4}), prepared(changes)
    captions_of = [[CAPTIONS[(row + turn % 2) % ROWS] for turn in range(each)] for row in range(ROWS)]
    expected = transcription(plain.module.model, batch.x, captions_of, input == "grid")
    (0.7 * expected).backward()
    assert step.backward(batch, 0)["forward"].item() == pytest.approx(expected.item(), abs=1e-12)
    torch.testing.assert_close(gradients(step), gradients(plain), rtol=0, atol=1e-11)
    assert gradients(step)["model.image_tower.backbone.conv1.0.weight"].abs().max() > 1e-6


def test_beside_the_other_terms_it_adds_to_their_loss():
    without, together = (step.backward(batch, 0) for step, batch in map(prepared, (EXACT, EXACT | DECODER)))
    assert together.keys() == {"loss", "contrastive", "forward", "inverse"} == without.keys() | {"forward"}
    parts = together["contrastive"] + 0.7 * together["forward"] + 0.3 * together["inverse"]
    assert together["loss"].item() == pytest.approx(parts.item())


def test_alone_it_leaves_the_text_tower_be_and_does_not_warn_of_that(caplog):
    step, _ = prepared(OBJECTIVES["captions alone"])
    assert not any(weight.requires_grad for weight in step.module.model.text_tower.parameters())
    assert caplog.text == ""


def test_a_caption_ends_with_the_end_token_unless_it_is_cut():
    tokenizer = learn_tokenizer(["a dog"] * 2, 300)
    targets = CaptionTargets(tokenizer, 4, tokenizer.sep_token_id)(["a dog", "a dog a dog a dog", "\ud83d"])
    a, dog = tokenizer.convert_tokens_to_ids(["Ġa", "Ġdog"])
    assert targets[:2].tolist() == [[a, dog, tokenizer.sep_token_id, -100], [a, dog, a, dog]]
