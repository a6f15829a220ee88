# ResNet50 and BERT-base: heads in closed form, the last blocks, and then the whole towers if the data is enough.
# coco-paper is the plain recipe.
preset: coco-paper
data:
  captions_per_image: 5
  cache_gigabytes: 20
image:
  lr_scale: 0.3
text:
  lr_scale: 0.3
head:
  start: fitted
train:
  fit_to_data: true
  batch_size: 32  # It grows with the data, to 128 for all of COCO.
  lr: 3.0e-4
  keep: best
