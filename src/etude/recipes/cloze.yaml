# Learn labels or choices as the words that fill a pattern's blank (PET); good with few rows
objective:
  name: cloze
optim:
  name: adamw
  warmup: 0.06
  schedule: linear
  betas: [0.9, 0.999]
  weight_decay: 0.01
train:
  patience: 3
eval:
  every: epoch
