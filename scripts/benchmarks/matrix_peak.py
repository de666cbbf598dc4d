"""Print the GFLOPS of the default device's best large matrix product, in the dtype that it trains in."""

import time

import mlx.core as mx


def gflops(size: int) -> float:
    x = mx.random.normal((size, size)).astype(mx.bfloat16 if mx.metal.is_available() else mx.float32)
    mx.eval(x)
    start = time.perf_counter()
    mx.eval(x @ x.T)
    return 2 * size**3 / (time.perf_counter() - start) / 1e9


if __name__ == "__main__":
    print(max(gflops(size) for size in (2048, 4096) for _ in range(5)))
