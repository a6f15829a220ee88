# Aligns two pretrained towers that stay as they are. With no augmentation, each input is encoded only once.
preset: coco-paper
data:
  captions_per_image: 5
augment:
  min_crop: 1.0
  flip: false
image:
  frozen: true
text:
  frozen: true
head:
  start: fitted
train:
  lr: 3.0e-4
  keep: best
  epochs: 20  # All but the first few cost next to nothing.
