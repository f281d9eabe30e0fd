# One BERT whose sub-models all work, for `etude search`; by masked LM, or from objective.teacher
tokenizer:
  kind: wordpiece
model:
  family: bert
objective:
  name: supernet
optim:
  name: muon
