# A pretrained ResNet50, and the authors' small BERT from scratch with a vocabulary learned from the captions.
preset: coco-paper
text:
  name: bert
  pretrained: false
  vocabulary_size: 8192
  options:
    num_hidden_layers: 4
    num_attention_heads: 6
train:
  lr: 3.0e-4
