"""Reward functions that a tiny model can learn from."""

import math


def early_letters(prompt, answer, row):
    """From -1 for an answer with no letter from a to m, up to 0 for one with nothing else."""
    return sum("a" <= letter <= "m" for letter in answer) / max(1, len(answer)) - 1


def says_otter(prompt, answer, row):
    return "otter" in answer


def length(prompt, answer, row):
    return math.sqrt(len(answer))


def constant(prompt, answer, row):
    return 0.25
