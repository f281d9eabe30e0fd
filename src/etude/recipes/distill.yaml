# Train a smaller model to imitate objective.teacher: a causal or masked model, or a classifier
objective:
  name: distill
