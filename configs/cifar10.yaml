# The paper's recipe for CIFAR-10.
preset: simclr
data:
  root: data/cifar10
  image_size: 32
views:
  source_size: 32
  blur_share: 0
image:
  name: resnet18
  small_stem: true
  options:
    zero_init_last: false
train:
  batch_size: 512
  epochs: 1000
  lr: 2.0  # batch/256
  warmup: 0.01
  validate_every: 10
