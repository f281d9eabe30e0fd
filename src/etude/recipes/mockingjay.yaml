# A speech encoder from unlabelled recordings: it restores spans of mel frames and their deltas
model:
  family: speech
objective:
  name: mockingjay
optim:
  name: muon
