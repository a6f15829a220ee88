# The paper's recipe for Omniglot, with L_CL alone. S is another drawing of X's character, which uses the labels.
data:
  root: data/omniglot
  pairs: same_class
  image_size: 28
  hold_out: classes
augment:
  min_crop: 0.85
  stretch: 1.25
  flip: false
views:
  rotation: 10
  shift: 0.1
image:
  name: conv4
  pretrained: false
head:
  kind: identity
objective:
  inverse: 0  # The paper's best is 2/1024, or 0.001953125.
  negatives: both_views
  temperature: 0.1
  learn_temperature: false
train:
  batch_size: 482
  epochs: 1000
  optimizer: adam
  lr: 1.0e-3
  warmup: 0
  schedule: constant
  weight_decay: 1.0e-6
  clip_norm: null
  validate_every: 25
probe:
  shots: 5
