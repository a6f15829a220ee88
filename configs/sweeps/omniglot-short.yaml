title: "The paper's objectives after 25 epochs of Omniglot"
seeds: [0, 1, 2]
settings: {preset: omniglot, train.epochs: 25, objective.reconstruction: revbce}
measure: [neighbours.top1]
variants:
  L_CL: {}
  L_CL + L_IP: {objective.inverse: 0.001953125}
  L_FP: {objective.contrastive: 0, objective.forward: 1.2755e-5}
  L_CL + L_FP: {objective.forward: 1.2755e-5}
  JS: {objective.bound: js}
  the same drawing: {data.pairs: same_drawing}
