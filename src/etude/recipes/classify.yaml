# Sort texts, pairs or recordings into classes, give them several labels, or predict a number
objective:
  name: classify
optim:
  name: adamw
  warmup: 0.06
  schedule: linear
  betas: [0.9, 0.999]
  weight_decay: 0.01
eval:
  every: epoch
