# Make model.pretrained's vectors for some words lean to no group, and keep the rest as it is
data:
  valid: 0.05
objective:
  name: debias
train:
  batch_size: 32
optim:
  name: adamw
  warmup: 0
  schedule: constant
  betas: [0.9, 0.999]
eval:
  every: 500
