# A speech encoder from unlabelled recordings: it restores spans of time and bands of frequency
model:
  family: speech
objective:
  name: tera
optim:
  name: muon
