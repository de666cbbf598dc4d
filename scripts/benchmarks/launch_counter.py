"""Count what Metal would be asked to do, on any machine. Graphs are built, and no float in them is computed."""

import ctypes
import math
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten
from numpy.lib.stride_tricks import as_strided

RULES = """\
- An operation is one launch, and moves its inputs and outputs; a broadcast input counts once. So is each kernel that
  `mx.compile` fuses. A concatenation is a launch for each piece, and padding is two.
- Views are free: slices, splits, transposes, broadcasts, and reshapes that need no copy.
- A gather moves only what it takes. A scatter or a slice update is taken to work in place.
- `mx.fast.rms_norm`, `layer_norm`, `rope`, `cross_entropy`, `scaled_dot_product_attention` and a custom Metal kernel
  are one launch each. The first four's gradients are 2, 3, 1 and 1, and attention's is 5 products for each tile of
  1024 x 1024 scores. With a mask array, attention's gradient is its plain operations.
- Element-wise bytes are those of all but matrix products and attention.
- A host wait is an `mx.eval`, or a read of a value, while launches are outstanding."""

_SAME_ARRAYS = {"Depends", "StopGradient", "Copy"}
_RESHAPES = {"Reshape", "Flatten", "Unflatten", "Squeeze", "ExpandDims"}
_PRODUCTS = {"Matmul", "AddMM", "QuantizedMatmul", "attention", "attention gradient"}
_READS = ("item", "tolist", "__float__", "__int__", "__bool__")
_TILE = 1024


class _Array(NamedTuple):
    id: int
    layout: np.ndarray  # its shape, item size and strides, over no memory

    @property
    def bytes(self) -> int:
        sizes = (size for size, stride in zip(self.layout.shape, self.layout.strides) if stride)
        return math.prod(sizes) * self.layout.itemsize


class LaunchCounter:
    def __init__(self) -> None:
        self.totals: Counter[str] = Counter()  # launches, bytes, elementwise_bytes and waits
        self.launches_by_kernel: Counter[str] = Counter()
        self.bytes_by_kernel: Counter[str] = Counter()
        self._outstanding = False

    def submit(self, *trees: Any) -> None:
        """Stands for `mx.async_eval`."""
        roots = [_address(x) for _, x in tree_flatten(trees) if isinstance(x, mx.array)]
        layouts: dict[int, np.ndarray] = {}  # of views
        for line in _walker()((ctypes.c_void_p * len(roots))(*roots), len(roots)).decode().splitlines():
            name, inputs, outputs, axes = line.split(";")
            inputs, outputs = _parse(inputs, layouts), _parse(outputs, {})
            if name == "Depends" and inputs[-1].id in _TAGS:
                self._add(*_TAGS[inputs[-1].id], sum(x.bytes for x in [*inputs[len(outputs) : -1], *outputs]))
            elif views := _views(name, inputs, outputs, axes):
                layouts.update({output.id: view for output, view in zip(outputs, views)})
            else:
                self._add(name, *_cost(name, inputs, outputs))

    def wait(self, *trees: Any) -> None:
        """Stands for `mx.eval`."""
        self.submit(*trees)
        self.totals["waits"] += self._outstanding
        self._outstanding = False

    def _add(self, name: str, launches: int, moved: int) -> None:
        self.totals.update(launches=launches, bytes=moved, elementwise_bytes=0 if name in _PRODUCTS else moved)
        self.launches_by_kernel[name] += launches
        self.bytes_by_kernel[name] += moved
        self._outstanding = True


@contextmanager
def counting() -> Iterator[LaunchCounter]:
    """Inside, MLX says that its device is a GPU, and every float that is evaluated comes out as 1."""
    counter = LaunchCounter()

    def reading(read: Callable[..., Any]) -> Callable[..., Any]:
        def after_waiting(x: Any, *arguments: Any, **options: Any) -> Any:
            if isinstance(x, mx.array):
                counter.wait(x)
            return read(x, *arguments, **options)

        return after_waiting

    changes = {
        mx: {"eval": counter.wait, "async_eval": counter.submit, "default_device": lambda: mx.Device(mx.gpu)},
        mx.array: {name: reading(getattr(mx.array, name)) for name in _READS},
        np: {"array": reading(np.array), "asarray": reading(np.asarray)},
        mx.fast: _FAST,
    }
    with ExitStack() as undo:
        for owner, attributes in changes.items():
            undo.enter_context(patch.multiple(owner, **attributes))
        yield counter


def _parse(text: str, layouts: dict[int, np.ndarray]) -> list[_Array]:
    arrays = []
    for entry in text.split(",")[:-1]:
        number, itemsize, *shape = map(int, entry.split())
        if number not in layouts:
            strides = [itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
            layouts[number] = as_strided(np.empty(1, f"u{itemsize}"), shape, strides)
        arrays.append(_Array(number, layouts[number]))
    return arrays


def _views(name: str, inputs: list[_Array], outputs: list[_Array], axes: str) -> list[np.ndarray]:
    """The layouts of the outputs, if they share the inputs' memory."""
    layouts, shape = [x.layout for x in inputs], outputs[0].layout.shape
    if name in _SAME_ARRAYS:
        return layouts
    if name == "CustomTransforms":
        return layouts[-len(outputs) :]
    if name == "Transpose":
        return [layouts[0].transpose([int(axis) for axis in axes.split()])]
    if name == "Broadcast":
        return [np.broadcast_to(layouts[0], shape)]
    if name in ("Slice", "Split"):
        return [as_strided(layouts[0], output.layout.shape) for output in outputs]
    if name in _RESHAPES:
        try:
            return [np.reshape(layouts[0], shape, copy=False)]
        except ValueError:
            return []
    return layouts if name == "Contiguous" and layouts[0].flags.c_contiguous else []


def _cost(name: str, inputs: list[_Array], outputs: list[_Array]) -> tuple[int, int]:
    """Launches and bytes."""
    if name.startswith("Gather"):
        return 1, 2 * outputs[0].bytes
    if name.startswith("Scatter") or name.endswith("SliceUpdate"):
        return 1, 2 * sum(x.bytes for x in inputs[1:])
    return {"Concatenate": len(inputs), "Pad": 2}.get(name, 1), sum(x.bytes for x in [*inputs, *outputs])


@cache
def _walker() -> Any:
    """Built with the C++ compiler that `mx.compile` needs on a CPU."""
    package, source = Path(mx.__file__).parent, Path(__file__).with_name("graph_walk.cpp")
    with tempfile.TemporaryDirectory() as folder:
        mlx = [f"-I{package}/include", f"-L{package}/lib", f"-Wl,-rpath,{package}/lib", "-lmlx"]
        subprocess.run(["c++", "-std=c++20", "-shared", "-fPIC", source, *mlx, "-o", f"{folder}/walk.so"], check=True)
        function = ctypes.CDLL(f"{folder}/walk.so").pretend_eval
    function.restype = ctypes.c_char_p
    return function


def _address(x: mx.array) -> int:
    """Of the C++ array. nanobind keeps its offset just after the Python object's header."""
    return id(x) + ctypes.c_int32.from_address(id(x) + object.__basicsize__).value


# Without Metal, `mx.fast` builds plain operations. Each call is replaced by one node, whose last input is a tag.
_TAGS: dict[int, tuple[str, int]] = {}


@cache
def _tag(name: str, launches: int) -> mx.array:
    tag = mx.array([0, 0])
    _TAGS[ctypes.c_size_t.from_address(_address(tag)).value] = name, launches  # an array's id is its first member
    return tag


def _kernel(name: str, launches: int, inputs: Sequence[Any], outputs: Sequence[mx.array]) -> list[mx.array]:
    """`outputs` give only their shapes and dtypes."""
    blanks = [mx.broadcast_to(mx.array(0, x.dtype), x.shape) for x in outputs]
    return mx.depends(blanks, [*(x for x in inputs if isinstance(x, mx.array)), _tag(name, launches)])


def _fused(name: str, gradient_launches: int) -> Callable[..., mx.array]:
    plain = getattr(mx.fast, name)

    def call(x: mx.array, *arguments: Any, **options: Any) -> mx.array:
        others = [value for value in (*arguments, *options.values()) if isinstance(value, mx.array)]
        floats = [x, *(value for value in others if mx.issubdtype(value.dtype, mx.floating))]
        output = plain(x, *arguments, **options)
        kernel = mx.custom_function(lambda _: _kernel(name, 1, [x, *others], [output])[0])
        kernel.vjp(lambda own, cotangent, _: _kernel(f"{name} gradient", gradient_launches, [*own, cotangent], own))
        return kernel(floats)

    return call


def _attention(q: mx.array, k: mx.array, v: mx.array, *, _plain: Any = mx.fast.scaled_dot_product_attention, **options):
    def gradients(inputs: list[mx.array], cotangent: mx.array, output: mx.array) -> list[mx.array]:
        if isinstance(options.get("mask"), mx.array):
            return mx.vjp(lambda *inputs: _plain(*inputs, **options), inputs, [cotangent])[1]
        tiles = math.ceil(q.shape[2] / _TILE) * math.ceil(k.shape[2] / _TILE)
        return _kernel("attention gradient", 5 * tiles, [*inputs, output, cotangent], inputs)

    # Metal writes the result with tokens before heads.
    output = [q.swapaxes(1, 2)]
    kernel = mx.custom_function(lambda x: _kernel("attention", 1, [*x, options.get("mask")], output)[0].swapaxes(1, 2))
    kernel.vjp(gradients)
    return kernel([q, k, v])


def _metal_kernel(name: str, **_: Any) -> Callable[..., list[mx.array]]:
    def call(inputs: list[mx.array], output_shapes: list, output_dtypes: list, **_: Any) -> list[mx.array]:
        return _kernel(name, 1, inputs, list(map(mx.zeros, output_shapes, output_dtypes)))

    return call


_GRADIENT_LAUNCHES = {"rms_norm": 2, "layer_norm": 3, "rope": 1, "cross_entropy": 1}  # a norm's include its weights'
_FAST = {name: _fused(name, launches) for name, launches in _GRADIENT_LAUNCHES.items()}
_FAST |= {"scaled_dot_product_attention": _attention, "metal_kernel": _metal_kernel}
