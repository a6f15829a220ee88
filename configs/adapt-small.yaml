# DINOv2-small and MiniLM, aligned in closed form and then trained in their last blocks. It takes minutes on a CPU.
data:
  captions_per_image: 5
  cache_gigabytes: 20
augment:  # With no augmentation, the frozen blocks see each image once.
  min_crop: 1.0
  flip: false
image:
  name: facebook/dinov2-small
  pooling: class_and_mean
  trainable_blocks: 2
  lr_scale: 0.3
text:
  name: sentence-transformers/all-MiniLM-L6-v2
  trainable_blocks: 2
  lr_scale: 0.3
head:
  start: fitted
  shared: false
objective:
  inverse: 0.0
train:
  fit_to_data: true
  batch_size: 128
  epochs: 4
  lr: 3.0e-4
  keep: best
  patience: 3
