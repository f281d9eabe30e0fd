"""Reading and splitting rows that have labels: classes, numbers or tags."""
