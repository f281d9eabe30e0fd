"""A side whose step is some large fp32 matrix products, and whose "tokens" are their FLOPs."""

import sys

import torch

from benchmarks.turns import end_turn

SIZE, REPEATS = 2048, 2

if __name__ == "__main__":
    left, right, product = (torch.randn(SIZE, SIZE) for _ in range(3))
    end_turn(0)
    for _ in range(int(sys.argv[1])):
        for _ in range(REPEATS):
            torch.mm(left, right, out=product)
        end_turn(REPEATS * 2 * SIZE**3)
