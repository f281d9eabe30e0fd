# Remove a social bias from model.pretrained's embeddings of some words, and keep the rest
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
