# Fine-tune model.pretrained to find the answer to a question in a text
objective:
  name: qa
train:
  patience: 3
optim:
  name: adamw
  warmup: 0.06
  schedule: linear
  betas: [0.9, 0.999]
  weight_decay: 0.01
eval:
  every: epoch
