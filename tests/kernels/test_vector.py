"""The loads and stores of `common/vector.cuh`, for every size of element and of access."""

import pytest
import torch

from pytriton_ops.runtime.cuda import _add_with_includes, nvrtc
from tests.gpusim import kernels

THREADS = 32
TYPES = {torch.uint8: "u8", torch.bfloat16: "bf16", torch.float16: "f16", torch.float32: "float"}

# Each case reverses a thread's vector, so an element in the wrong place of a word shows.
SOURCE = """
#include "common/vector.cuh"

template <int kSize, int kPiece>
DEVICE void reverse(const T* from, T* to) {
  PackedVector<T, kSize> in = {};
  for (int offset = 0; offset < in.kBytes; offset += kPiece) {
    in.template read<kPiece>(offset, from + threadIdx.x * kSize + offset / sizeof(T));
  }
  FloatVector<kSize> values = in.unpack(), reversed;
  for (int i = 0; i < kSize; ++i) reversed.at[i] = values.at[kSize - 1 - i];
  const auto out = PackedVector<T, kSize>::rounding(reversed);
  for (int offset = 0; offset < out.kBytes; offset += kPiece) {
    out.template write<kPiece>(offset, to + threadIdx.x * kSize + offset / sizeof(T));
  }
}
"""


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_every_element_keeps_its_place_and_nothing_else_is_written(dtype, monkeypatch):
    widths = (1, 2, 4, 8, 16)
    cases = [(n, b) for n in widths for b in widths if dtype.itemsize <= b <= n * dtype.itemsize]
    row = THREADS * max(widths)
    calls = [f"reverse<{n}, {b}>(x, y + {i * row});" for i, (n, b) in enumerate(cases)]
    source = f'#include "common/types.cuh"\nusing T = {TYPES[dtype]};\n{SOURCE}'
    files = {"planted.cu": source + kernels.kernel_source("const T* x, T* y", "\n".join(calls))}
    _add_with_includes("common/vector.cuh", files)
    options = [
        "--std=c++17",
        "-lineinfo",
        "--gpu-architecture=sm_{}{}".format(*torch.cuda.get_device_capability()),
    ]
    monkeypatch.setattr(
        kernels, "compile_cubin", lambda name: nvrtc().compile(name, files, options)
    )

    x = (torch.arange(row) % 255 + 1).to(dtype)
    y = torch.zeros(len(cases), row, dtype=dtype, device="cuda")
    kernels.launch("planted.cu", x.cuda(), y, threads=THREADS)
    for (size, piece), found in zip(cases, y.cpu(), strict=True):
        used = THREADS * size
        assert torch.equal(found[:used], x[:used].view(-1, size).flip(1).flatten()), (size, piece)
        assert not found[used:].any()
