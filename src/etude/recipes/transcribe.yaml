# Train a speech encoder with CTC, or fine-tune Whisper, to write what recordings say
objective:
  name: transcribe
model:
  family: speech
optim:
  name: adamw
  warmup: 0.1
  schedule: linear
  betas: [0.9, 0.999]
  weight_decay: 0.01
eval:
  every: epoch
