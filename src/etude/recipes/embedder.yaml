# Train model.pretrained to give similar texts similar vectors, for search or for comparing texts
objective:
  name: embedder
train:
  patience: 3
optim:
  name: adamw
  warmup: 0.1
  schedule: linear
  betas: [0.9, 0.999]
  weight_decay: 0.01
eval:
  every: epoch
