# Small towers for the scenes that `vtssl demo` draws.
data:
  image_size: 48
  workers: 0
augment:
  min_crop: 1.0  # a crop could cut off a shape that the caption names
image:
  name: resnet10t
  pretrained: false
  options:
    channels: [16, 32, 64, 128]
    stem_width: 16
text:
  name: bert
  pretrained: false
  vocabulary_size: 512
  dropout: 0.0
  options:
    hidden_size: 64
    intermediate_size: 128
    num_hidden_layers: 2
    num_attention_heads: 2
head:
  dim: 64
train:
  batch_size: 64
  epochs: 12
  lr: 3.0e-3
  precision: fp32
