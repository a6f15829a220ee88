# A small BERT from scratch, with a vocabulary learned from the text, on two cores.
preset: mlm
text:
  name: bert
  pretrained: false
  vocabulary_size: 4096
  dropout: 0.0
  options:
    hidden_size: 128
    intermediate_size: 512
    num_hidden_layers: 2
    num_attention_heads: 4
train:
  epochs: 10
  lr: 2.0e-3
