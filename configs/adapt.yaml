# Adapts a SigLIP to your pairs, and keeps it as it was unless validation shows a clear gain.
init: google/siglip-base-patch16-224
data:
  captions_per_image: 5
  cache_gigabytes: 20
augment:  # With no augmentation, the frozen blocks see each image once.
  min_crop: 1.0
  flip: false
image:
  trainable_blocks: 3
  patch_dropout: 0.75
  lr_scale: 1.0
text:
  trainable_blocks: 1
  lr_scale: 1.0
objective:
  bound: cpc  # In small batches it gains far more than SigLIP's own sigmoid loss.
  temperature: 0.03
  inverse: 0.0
  inverse_on: projections
train:
  fit_to_data: true
  batch_size: 64
  epochs: 3
  lr: 1.5e-4
  keep: best
  patience: 3
