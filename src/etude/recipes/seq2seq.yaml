# Fine-tune an encoder-decoder, such as T5 or BART, to translate, summarise or rewrite
objective:
  name: seq2seq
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
