# A small GPT-2 from scratch, with a vocabulary learned from the text, on two cores.
preset: causal-lm
text:
  name: gpt2
  pretrained: false
  vocabulary_size: 4096
  dropout: 0.0
  options:
    n_embd: 128
    n_layer: 2
    n_head: 4
train:
  epochs: 3
  lr: 2.0e-3
