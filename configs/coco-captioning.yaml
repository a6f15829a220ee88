# Fitted heads, the towers' last blocks and a caption decoder, so that one model both finds images and describes them.
preset: coco-paper
data:
  captions_per_image: 5
image:
  trainable_blocks: 3
  lr_scale: 0.03  # The new decoder needs far larger steps than the towers do.
text:
  trainable_blocks: 4
  lr_scale: 0.1
head:
  start: fitted
objective:
  forward: 1.0
