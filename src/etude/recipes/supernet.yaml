# A weight-sharing BERT for `etude search`, trained by masked LM or from objective.teacher
tokenizer:
  kind: wordpiece
model:
  family: bert
objective:
  name: supernet
optim:
  name: muon
