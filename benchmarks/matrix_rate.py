"""Prints the best FLOP/s that a large `torch.mm` reaches here in fp32."""

import timeit

import torch

SIZE = 2048

if __name__ == "__main__":
    left, right, product = (torch.randn(SIZE, SIZE) for _ in range(3))
    print(2 * SIZE**3 / min(timeit.repeat(lambda: torch.mm(left, right, out=product), number=1, repeat=20)))
