"""Tiny transformers models, saved as a user would have them."""

import transformers

from vtssl.network.towers.tokenizer import learn_tokenizer

CAPTIONS = ["a red star beside a ring", "a dog", "two dogs on a beach, and a red ball"] * 2
BERT = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ARCHITECTURES = {
    "bert": BERT,
    "roberta": BERT | {"max_position_embeddings": 20},
    "distilbert": {"dim": 16, "hidden_dim": 16, "n_layers": 1, "n_heads": 2},
    "t5": {"d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_decoder_layers": 1, "num_heads": 2},
    "gpt2": {"n_embd": 16, "n_layer": 1, "n_head": 2},
}


def save_text_model(folder, architecture, with_tokenizer=True):
    vocabulary = learn_tokenizer(CAPTIONS, 400)
    options = ARCHITECTURES[architecture] | {"vocab_size": len(vocabulary), "pad_token_id": vocabulary.pad_token_id}
    network = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(architecture, **options))
    network.half().save_pretrained(folder)
    if with_tokenizer:
        vocabulary.save_pretrained(folder)
    return network
