# Continue model.pretrained's own pre-training objective, on your text or recordings
objective:
  name: own
optim:
  name: adamw
  warmup: 0.05
  schedule: linear
  betas: [0.9, 0.999]
eval:
  max_batches: 16
