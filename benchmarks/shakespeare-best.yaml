# The quality of the classic recipe's GPU version, on a CPU:
#   etude train benchmarks/shakespeare-best.yaml data.train=TRAIN data.test=TEST
# Dropout and weight decay come with the defaults, since the text is repeated.
extends: gpt
data:
  seq_len: 256
  valid: 0
model:
  layers: 4
  heads: 2
train:
  epochs: 6
optim:
  lr: 0.03
  adamw_lr_ratio: 0.1
  embedding_lr_ratio: 20
