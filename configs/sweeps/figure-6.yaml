title: "Figure 6: the forms of L_CL and of L_FP, on Omniglot"
seeds: [0, 1, 2, 3, 4]
settings: {preset: omniglot}
measure: [neighbours.top1]
curve: [25, 100, 300, 1000, 3000, 10000]
panels:
  contrastive:
    variants:
      CPC: {objective.bound: cpc}
      JS: {objective.bound: js}
  forward:
    settings: {train.epochs: 20000, objective.contrastive: 0, objective.forward: 1.2755e-5}
    variants:
      MSE: {objective.reconstruction: mse}
      BCE: {objective.reconstruction: bce}
      RevBCE: {objective.reconstruction: revbce}
