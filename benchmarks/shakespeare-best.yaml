# The fewest bits per byte on Tiny Shakespeare, within six times the classic recipe's time:
#   etude train benchmarks/shakespeare-best.yaml data.train=TRAIN data.test=TEST
# The text is small, so a strong weight decay does more than dropout. Long rows come last, when they are few.
extends: gpt
data:
  valid: 0
model:
  layers: 5
  hidden: 192
  heads: 3
  ffn: 384
  max_positions: 1024
  dropout: 0.05
  attention_dropout: 0.1
train:
  epochs: 11
  precision: bf16
optim:
  lr: 0.025
  adamw_lr_ratio: 0.1
  embedding_lr_ratio: 20
  weight_decay: 0.6
phases:
  - {share: 0.8, data.seq_len: 256, train.batch_size: 16, optim.decay: 0.75, optim.final_lr_ratio: 0.3}
  - {share: 0.2, data.seq_len: 1024, train.batch_size: 4, optim.lr: 0.0075, optim.warmup: 0, optim.schedule: linear}
