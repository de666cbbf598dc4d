"""Files, signals, the console, macOS and BLAS. Nothing here imports MLX."""
