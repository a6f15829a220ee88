# Rotation for images of 32 pixels, on two cores.
preset: rotation
data:
  root: data/cifar10
  image_size: 32
augment:
  min_crop: 0.6
views:
  source_size: 32
image:
  name: resnet10t
  small_stem: true
  options:
    channels: [16, 32, 64, 128]
    stem_width: 16
train:
  epochs: 16
  lr: 3.0e-3
