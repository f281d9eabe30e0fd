"""What a run would cost, worked out without running it."""
