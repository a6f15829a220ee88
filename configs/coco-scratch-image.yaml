# A ResNet50 from scratch, taught by a pretrained BERT.
preset: coco-paper
image:
  name: resnet50
  pretrained: false
train:
  epochs: 30
