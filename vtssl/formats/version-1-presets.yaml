# The defaults and presets of format version 1, whose runs do not record them. Never change this file.
defaults: {preset: coco, out: null, seed: 0, data.root: null, data.year: null, data.train: null, data.val: null, data.val_share: null,
    data.hold_out: images, data.images: null, data.format: null, data.encoding: utf-8, data.image_column: null, data.caption_column: null,
    data.label_column: null, data.label_separator: ',;|', data.samples: null, data.pairs: caption, data.image_size: 224,
    data.workers: null, data.reduced_decoding: true, data.cache: null, data.cache_gigabytes: 5.0, data.max_bad_share: 0.05,
    augment.min_crop: 0.5, augment.flip: true, augment.stretch: 1.3333333333333333, augment.color_jitter: 0.0, views.source_size: null,
    views.rotation: 0.0, views.shift: 0.0, views.hue: 0.0, views.jitter_share: 1.0, views.grey_share: 0.0, views.blur_share: 0.0,
    image.name: resnet50.a1_in1k, image.pretrained: true, image.frozen: false, image.frozen_batch_norm: false, image.small_stem: false,
    image.lr_scale: 0.1, image.options: {}, text.name: google-bert/bert-base-uncased, text.pretrained: true, text.frozen: false,
    text.lr_scale: 0.03, text.vocabulary_size: null, text.max_length: 128, text.pooling: mean, text.dropout: null,
    text.options: {}, head.kind: linear, head.dim: 512, objective.contrastive: 1.0, objective.forward: 0.0, objective.inverse: null,
    objective.bound: cpc, objective.negatives: both_ways, objective.temperature: 0.07, objective.learn_temperature: true,
    objective.normalize: true, objective.inverse_on: features, objective.inverse_normalize: true, objective.reconstruction: mse,
    objective.mask_share: 0.15, train.batch_size: 128, train.micro_batch_size: null, train.epochs: 10, train.steps: null,
    train.optimizer: adamw, train.lr: 0.001, train.warmup: 0.05, train.schedule: cosine, train.weight_decay: 0.05,
    train.clip_norm: 5.0, train.precision: auto, train.compile: false, train.checkpoint_activations: false, train.validate_every: 1,
    train.checkpoint_every: 500, train.keep_checkpoints: 2, probe.tower: null, probe.penalty: null, probe.label_share: 1.0,
    probe.shots: null, probe.prompt: 'a photo of a {}', probe.blanks: null, probe.words: null, probe.direction: she
      - he, information.every: null, information.images: 10000, information.estimator: infonce, log.tensorboard: false,
    log.wandb: false}
presets:
  causal-lm: {preset: causal-lm, data.pairs: next_token, text.name: openai-community/gpt2, text.lr_scale: 1.0,
    head.kind: identity, objective.contrastive: 0.0, objective.forward: 1.0, train.batch_size: 64, train.epochs: 3,
    train.lr: 5.0e-05, train.weight_decay: 0.01, train.clip_norm: 1.0}
  causal-lm-small: {preset: causal-lm-small, data.pairs: next_token, text.name: gpt2, text.pretrained: false, text.lr_scale: 1.0,
    text.vocabulary_size: 4096, text.dropout: 0.0, text.options: {n_embd: 128, n_layer: 2, n_head: 4},
    head.kind: identity, objective.contrastive: 0.0, objective.forward: 1.0, train.batch_size: 64, train.epochs: 3,
    train.lr: 0.002, train.weight_decay: 0.01, train.clip_norm: 1.0}
  cifar10: {preset: cifar10, data.root: data/cifar10, data.pairs: two_views, data.image_size: 32, augment.min_crop: 0.08,
    augment.color_jitter: 0.4, views.source_size: 32, views.hue: 0.1, views.jitter_share: 0.8, views.grey_share: 0.2,
    image.name: resnet18, image.pretrained: false, image.small_stem: true, image.options: {zero_init_last: false},
    head.kind: mlp, head.dim: 128, objective.contrastive: 2.0, objective.inverse: 5.859375e-05, objective.negatives: both_views,
    objective.temperature: 0.5, objective.learn_temperature: false, objective.inverse_normalize: false,
    train.batch_size: 512, train.epochs: 1000, train.optimizer: lars, train.lr: 2.0, train.warmup: 0.01,
    train.weight_decay: 1.0e-06, train.clip_norm: null, train.validate_every: 10}
  cifar10-small: {preset: cifar10-small, data.root: data/cifar10, data.pairs: two_views, data.image_size: 32, augment.min_crop: 0.25,
    augment.color_jitter: 0.4, views.source_size: 32, views.hue: 0.1, views.jitter_share: 0.8, views.grey_share: 0.2,
    image.name: resnet10t, image.pretrained: false, image.small_stem: true, image.options: {zero_init_last: false,
      channels: [16, 32, 64, 128], stem_width: 16}, head.kind: mlp, head.dim: 128, objective.contrastive: 2.0,
    objective.inverse: 5.859375e-05, objective.negatives: both_views, objective.temperature: 0.2, objective.learn_temperature: false,
    objective.inverse_normalize: false, train.epochs: 28, train.lr: 0.003, train.clip_norm: null, train.validate_every: 10}
  coco: {data.root: data/coco}
  coco-frozen: {preset: coco-frozen, data.root: data/coco, augment.min_crop: 1.0, augment.flip: false, image.frozen: true,
    text.frozen: true, train.epochs: 20}
  coco-scratch: {preset: coco-scratch, data.root: data/coco, image.name: resnet50, image.pretrained: false, text.name: bert,
    text.pretrained: false, text.vocabulary_size: 8192, text.options: {num_hidden_layers: 4, num_attention_heads: 6},
    train.epochs: 30, train.lr: 0.0003}
  coco-scratch-image: {preset: coco-scratch-image, data.root: data/coco, image.name: resnet50, image.pretrained: false,
    train.epochs: 30}
  coco-scratch-text: {preset: coco-scratch-text, data.root: data/coco, text.name: bert, text.pretrained: false, text.vocabulary_size: 8192,
    text.options: {num_hidden_layers: 4, num_attention_heads: 6}, train.lr: 0.0003}
  demo: {preset: demo, data.image_size: 48, data.workers: 0, augment.min_crop: 1.0, image.name: resnet10t,
    image.pretrained: false, image.options: {channels: [16, 32, 64, 128], stem_width: 16}, text.name: bert,
    text.pretrained: false, text.vocabulary_size: 512, text.dropout: 0.0, text.options: {hidden_size: 64,
      intermediate_size: 128, num_hidden_layers: 2, num_attention_heads: 2}, head.dim: 64, train.batch_size: 64,
    train.epochs: 12, train.lr: 0.003, train.precision: fp32}
  finetune: {preset: finetune, data.pairs: image_label, head.kind: identity, objective.contrastive: 0.0, objective.forward: 1.0,
    train.batch_size: 32}
  finetune-text: {preset: finetune-text, data.pairs: text_label, head.kind: identity, objective.contrastive: 0.0, objective.forward: 1.0,
    train.batch_size: 32, train.epochs: 4}
  mlm: {preset: mlm, data.pairs: masked_tokens, text.lr_scale: 1.0, head.kind: identity, objective.contrastive: 0.0,
    objective.forward: 1.0, train.batch_size: 64, train.epochs: 3, train.lr: 5.0e-05, train.weight_decay: 0.01,
    train.clip_norm: 1.0}
  mlm-small: {preset: mlm-small, data.pairs: masked_tokens, text.name: bert, text.pretrained: false, text.lr_scale: 1.0,
    text.vocabulary_size: 4096, text.dropout: 0.0, text.options: {hidden_size: 128, intermediate_size: 512,
      num_hidden_layers: 2, num_attention_heads: 4}, head.kind: identity, objective.contrastive: 0.0,
    objective.forward: 1.0, train.batch_size: 64, train.lr: 0.002, train.weight_decay: 0.01, train.clip_norm: 1.0}
  omniglot: {preset: omniglot, data.root: data/omniglot, data.hold_out: classes, data.pairs: same_class, data.image_size: 28,
    augment.min_crop: 0.85, augment.flip: false, augment.stretch: 1.25, views.rotation: 10.0, views.shift: 0.1,
    image.name: conv4, image.pretrained: false, head.kind: identity, objective.inverse: 0.0, objective.negatives: both_views,
    objective.temperature: 0.1, objective.learn_temperature: false, train.batch_size: 482, train.epochs: 1000,
    train.optimizer: adam, train.warmup: 0.0, train.schedule: constant, train.weight_decay: 1.0e-06,
    train.clip_norm: null, train.validate_every: 25, probe.shots: 5}
  omniglot-small: {preset: omniglot-small, data.root: data/omniglot, data.hold_out: classes, data.pairs: same_class,
    data.image_size: 28, augment.min_crop: 0.85, augment.flip: false, augment.stretch: 1.25, views.rotation: 10.0,
    views.shift: 0.1, image.name: conv4, image.pretrained: false, image.options: {channels: [16, 64,
        128, 128]}, head.kind: identity, objective.inverse: 0.0, objective.negatives: both_views, objective.temperature: 0.1,
    objective.learn_temperature: false, train.epochs: 230, train.lr: 0.003, train.clip_norm: null, train.validate_every: 25,
    probe.shots: 5}
  rotation: {preset: rotation, data.pairs: rotation, augment.min_crop: 0.35, image.name: resnet50, image.pretrained: false,
    head.kind: identity, objective.contrastive: 0.0, objective.forward: 1.0, train.epochs: 100}
  rotation-small: {preset: rotation-small, data.root: data/cifar10, data.pairs: rotation, data.image_size: 32, augment.min_crop: 0.6,
    views.source_size: 32, image.name: resnet10t, image.pretrained: false, image.small_stem: true, image.options: {
      channels: [16, 32, 64, 128], stem_width: 16}, head.kind: identity, objective.contrastive: 0.0,
    objective.forward: 1.0, train.epochs: 16, train.lr: 0.003}
  simclr: {preset: simclr, data.pairs: two_views, augment.min_crop: 0.08, augment.color_jitter: 0.4, views.hue: 0.1,
    views.jitter_share: 0.8, views.grey_share: 0.2, views.blur_share: 0.5, image.name: resnet50, image.pretrained: false,
    head.kind: mlp, head.dim: 128, objective.contrastive: 2.0, objective.inverse: 5.859375e-05, objective.negatives: both_views,
    objective.temperature: 0.5, objective.learn_temperature: false, objective.inverse_normalize: false,
    train.batch_size: 256, train.epochs: 100, train.optimizer: lars, train.lr: 1.0, train.warmup: 0.1,
    train.weight_decay: 1.0e-06, train.clip_norm: null}
