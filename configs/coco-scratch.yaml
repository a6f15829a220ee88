# Both towers from scratch. Needs no network.
preset: coco-scratch-text
image:
  name: resnet50
  pretrained: false
train:
  epochs: 30
