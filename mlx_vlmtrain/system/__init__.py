"""This package deals with files, signals, the console, macOS and BLAS. Nothing in it imports MLX."""
