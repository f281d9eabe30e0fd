# Direct preference optimization: teach model.pretrained to prefer chosen answers to rejected ones
objective:
  name: dpo
train:
  patience: 3
optim:
  name: adamw
  warmup: 0.1
  schedule: linear
  betas: [0.9, 0.999]
  weight_decay: 0
eval:
  every: epoch
