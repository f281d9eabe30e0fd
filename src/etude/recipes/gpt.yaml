# A modern language model from scratch: Qwen3's architecture, trained with Muon
model:
  family: qwen3
objective:
  name: causal
optim:
  name: muon
  orthogonalisation: quick
