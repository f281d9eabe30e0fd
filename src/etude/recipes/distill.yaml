# Distil objective.teacher into a smaller model: a causal or masked model, or a classifier
objective:
  name: distill
