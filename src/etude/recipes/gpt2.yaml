# The classic GPT-2 architecture from scratch, trained with AdamW
model:
  family: gpt2
objective:
  name: causal
optim:
  name: adamw
  warmup: 0.05
  decay: 0.3
  weight_decay: 0.1
