# An ELECTRA encoder from scratch: a generator and a discriminator, trained together
tokenizer:
  kind: wordpiece
model:
  family: electra
objective:
  name: electra
optim:
  name: muon
  orthogonalisation: quick
