"""Races Pipewright against PyTorch's ways to train on the same cores. docs/benchmarks.md gives the method."""

RANKS = 2
