# Aligns two pretrained towers that stay as they are. With no augmentation, each input is encoded only once.
preset: coco-paper
augment:
  min_crop: 1.0
  flip: false
image:
  frozen: true
text:
  frozen: true
train:
  epochs: 20  # All but the first few cost next to nothing.
