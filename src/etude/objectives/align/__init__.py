"""Post-training: learning from preferences, and from rewards for the model's own answers."""
