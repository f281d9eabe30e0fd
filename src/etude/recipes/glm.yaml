# A GLM from scratch: it fills blanks of any length, and continues text
model:
  family: glm
objective:
  name: glm
optim:
  name: muon
  orthogonalisation: quick
