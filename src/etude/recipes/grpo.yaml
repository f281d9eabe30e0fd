# Reinforcement learning (GRPO): train model.pretrained on the rewards that its own answers get
objective:
  name: grpo
optim:
  name: adamw
  warmup: 0.05
  schedule: wsd
  decay: 0.3
  betas: [0.9, 0.999]
  weight_decay: 0
