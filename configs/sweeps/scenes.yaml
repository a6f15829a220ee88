# Run `vtssl prepare scenes` first.
title: "What L_IP discards from the demo's scenes"
seeds: [0, 1, 2]
settings: {preset: demo, data.root: data/scenes}
measure:
  - information.readable/shapes
  - information.readable/colours
  - information.readable/background
  - information.readable/positions
  - information.i_z_s
  - information.unexplained_by_s
  - information.effective_rank
  - linear.micro_roc_auc
panels:
  trained:
    grid:
      objective.inverse: [0, 0.1, 1, 10]
  untrained:
    settings: {train.steps: 0}
