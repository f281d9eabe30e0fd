# A BERT encoder from scratch: masked language modelling with a WordPiece tokenizer
tokenizer:
  kind: wordpiece
model:
  family: bert
objective:
  name: masked
optim:
  name: muon
  orthogonalisation: quick
