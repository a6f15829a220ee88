# The default recipe with a caption decoder, so that one model both finds images and describes them.
preset: coco
objective:
  forward: 1.0
train:  # The new decoder needs larger steps than fitted heads do. The towers' rates stay about as they are.
  lr: 1.0e-3
image:
  lr_scale: 0.03
text:
  lr_scale: 0.1
