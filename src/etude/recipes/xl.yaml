# Transformer-XL from scratch: relative positions, and a memory of the text before each sequence
model:
  family: xl
objective:
  name: causal
optim:
  name: muon
