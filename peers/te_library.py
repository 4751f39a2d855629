"""Transformer Engine's own RMSNorm kernels, called through the C API of its shipped library.

This needs only the `transformer-engine-cu13` wheel, not TE's torch binding, which takes about
20 minutes to build. TE reports errors as C++ exceptions, which would abort the process from here,
so arguments are checked first.
"""

import ctypes
import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import torch

_LIBRARY_NAME = "libtransformer_engine.so"
FLOAT_TYPES = (torch.float32, torch.float16, torch.bfloat16)
_TYPE_CODES = {
    torch.uint8: 0,
    torch.int32: 2,
    torch.int64: 3,
    torch.float32: 4,
    torch.float16: 5,
    torch.bfloat16: 6,
    torch.float8_e4m3fn: 7,
}
_DELAYED_SCALING = 0  # the mode of a tensor that is not quantised
_ROWWISE_DATA, _SCALE, _AMAX, _ROWWISE_SCALE_INV = 0, 2, 3, 4
# TE links to these by name, and their folders in torch's wheels are on no search path.
_DEPENDENCIES = (
    "cu13/lib/libnvrtc-builtins.so.13.*",
    "cu13/lib/libnvrtc.so.13",
    "cudnn/lib/libcudnn*.so.9",
)


class _Shape(ctypes.Structure):
    _fields_ = (("sizes", ctypes.c_size_t * 15), ("dimensions", ctypes.c_size_t))


class _Data(ctypes.Structure):
    _fields_ = (("pointer", ctypes.c_void_p), ("type_code", ctypes.c_int), ("shape", _Shape))


def unavailable_reason() -> str | None:
    """Why TE's kernels cannot run here, or None if they can."""
    if not torch.cuda.is_available():
        return "there is no GPU"
    try:
        open_library()
    except OSError as error:
        return str(error)
    return None


@cache
def open_library() -> ctypes.CDLL:
    """Opens it for the whole process, so that TE's torch binding finds it too."""
    path = _library_path()
    wheels = importlib.util.find_spec("nvidia")
    for folder in map(Path, (wheels and wheels.submodule_search_locations) or ()):
        for pattern in _DEPENDENCIES:
            for dependency in sorted(folder.glob(pattern)):
                _open_lazily(dependency)
        if (folder / "cu13/include").is_dir():
            os.environ.setdefault("NVTE_CUDA_INCLUDE_DIR", str(folder / "cu13/include"))
    library = _open_lazily(path)
    library.nvte_create_tensor.restype = ctypes.c_void_p
    library.nvte_tensor_shape.restype = _Shape
    return library


def handle_of(tensor: torch.Tensor | None, cleanup: ExitStack) -> ctypes.c_void_p:
    """TE's description of a dense tensor, or an empty one. It lives until `cleanup` closes."""
    library = open_library()
    handle = ctypes.c_void_p(library.nvte_create_tensor(_DELAYED_SCALING))
    cleanup.callback(library.nvte_destroy_tensor, handle)
    if tensor is not None:
        _set_part(handle, _ROWWISE_DATA, tensor)
    return handle


def _set_part(handle: ctypes.c_void_p, part: int, tensor: torch.Tensor) -> None:
    shape = _Shape(tuple(tensor.shape), tensor.dim())
    data = _Data(tensor.data_ptr(), _TYPE_CODES[tensor.dtype], shape)
    open_library().nvte_set_tensor_param(ctypes.byref(handle), part, ctypes.byref(data))


def rmsnorm_forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    *,
    zero_centered_gamma: bool = False,
    out_dtype: torch.dtype | None = None,
    sm_margin: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns y, and rstd with one element for each row of x."""
    rows = _rows_of(x, weight)
    out_dtype = out_dtype or x.dtype
    if out_dtype not in (FLOAT_TYPES if x.dtype == torch.float32 else (x.dtype,)):
        raise ValueError(f"out_dtype is {out_dtype}, and TE has no such kernel for {x.dtype}")
    if not eps >= 0:
        raise ValueError(f"eps is {eps}, expected at least 0")
    y = torch.empty_like(rows, dtype=out_dtype)
    rstd = rows.new_empty(len(rows), dtype=torch.float32)
    arguments = (rows, weight.contiguous().view(-1), ctypes.c_float(eps), y, rstd)
    _call(open_library().nvte_rmsnorm_fwd, arguments, x.device, sm_margin, zero_centered_gamma)
    return y.view(x.shape), rstd


def rmsnorm_forward_fp8(
    x: torch.Tensor,
    weight: torch.Tensor,
    eps: float,
    *,
    scale: torch.Tensor,
    amax: torch.Tensor,
    zero_centered_gamma: bool = False,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Delayed scaling, which TE has only for E4M3. Returns the data, 1 / scale, and rstd."""
    rows = _rows_of(x, weight)
    for name, tensor in (("scale", scale), ("amax", amax)):
        _check_like(name, tensor, torch.Size([1]), torch.float32, x.device)
    data, scale_inv = torch.empty_like(rows, dtype=torch.float8_e4m3fn), torch.empty_like(scale)
    rstd = rows.new_empty(len(rows), dtype=torch.float32)
    with ExitStack() as cleanup:
        y = handle_of(data, cleanup)
        for part, tensor in ((_SCALE, scale), (_AMAX, amax), (_ROWWISE_SCALE_INV, scale_inv)):
            _set_part(y, part, tensor)
        arguments = (rows, weight.contiguous().view(-1), ctypes.c_float(eps), y, rstd)
        _call(open_library().nvte_rmsnorm_fwd, arguments, x.device, 0, zero_centered_gamma)
    return data, scale_inv, rstd


def transposed(data: torch.Tensor) -> torch.Tensor:
    """How delayed scaling makes its second copy from the first, which is a dense matrix."""
    result = data.new_empty(data.shape[::-1])
    stream = ctypes.c_void_p(torch.cuda.current_stream(data.device).cuda_stream)
    with torch.cuda.device(data.device), ExitStack() as cleanup:
        open_library().nvte_transpose(handle_of(data, cleanup), handle_of(result, cleanup), stream)
    return result


def rmsnorm_backward(
    dy: torch.Tensor,
    x: torch.Tensor,
    rstd: torch.Tensor,
    weight: torch.Tensor,
    *,
    add: torch.Tensor | None = None,
    zero_centered_gamma: bool = False,
    sm_margin: int = 0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns dx, with `add` added if it is given, and dweight."""
    rows = _rows_of(x, weight)
    _check_like("dy", dy, x.shape, x.dtype, x.device)
    _check_like("rstd", rstd.reshape(-1), rows.shape[:1], torch.float32, x.device)
    function, inputs = open_library().nvte_rmsnorm_bwd, [_rows_of(dy, weight), rows]
    if add is not None:
        _check_like("add", add, x.shape, x.dtype, x.device)
        function, inputs = open_library().nvte_rmsnorm_bwd_add, [*inputs, _rows_of(add, weight)]
    dx, dweight = torch.empty_like(rows), weight.new_empty(weight.numel())
    arguments = (*inputs, rstd.contiguous().view(-1), weight.contiguous().view(-1), dx, dweight)
    _call(function, arguments, x.device, sm_margin, zero_centered_gamma)
    return dx.view(x.shape), dweight.view(weight.shape)


def _library_path() -> Path:
    if chosen := os.environ.get("PYTRITON_OPS_TE_LIBRARY"):
        return Path(chosen)
    installed = importlib.util.find_spec("transformer_engine")
    # An importable TE comes first, since its torch binding opens its own copy of the library.
    packages = [
        *map(Path, (installed and installed.submodule_search_locations) or ()),
        Path(sys.prefix, "te-core", "transformer_engine"),
    ]
    for package in packages:
        for path in (package / "wheel_lib" / _LIBRARY_NAME, package / _LIBRARY_NAME):
            if path.exists():
                return path
    raise FileNotFoundError(
        f"{_LIBRARY_NAME} was not found: run `make setup`, or name it in PYTRITON_OPS_TE_LIBRARY"
    )


def _open_lazily(path: Path) -> ctypes.CDLL:
    """ctypes would bind every symbol now, and TE's GEMMs name a newer cuBLAS than torch ships."""
    loader = ctypes.CDLL(None)
    loader.dlopen.restype, loader.dlerror.restype = ctypes.c_void_p, ctypes.c_char_p
    handle = loader.dlopen(os.fsencode(path), os.RTLD_LAZY | os.RTLD_GLOBAL)
    if not handle:
        raise OSError(loader.dlerror().decode())
    return ctypes.CDLL(str(path), handle=handle)


def _rows_of(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """TE takes dense matrices only, and its torch binding copies anything else too."""
    if not x.is_cuda or x.dtype not in FLOAT_TYPES or x.numel() == 0:
        raise ValueError(
            f"x is {x.dtype} {list(x.shape)} on {x.device}, expected a CUDA tensor of "
            "float32, float16 or bfloat16 that is not empty"
        )
    _check_like("weight", weight, x.shape[-weight.dim() :], x.dtype, x.device)
    return x.contiguous().view(-1, weight.numel())


def _check_like(
    name: str, tensor: torch.Tensor, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> None:
    if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
        raise ValueError(
            f"{name} is {tensor.dtype} {list(tensor.shape)} on {tensor.device}, "
            f"expected {dtype} {list(shape)} on {device}"
        )


def _call(
    function: Callable[..., None],
    arguments: Sequence[torch.Tensor | ctypes.c_float | ctypes.c_void_p],
    device: torch.device,
    sm_margin: int,
    zero_centered_gamma: bool,
) -> None:
    """Calls twice, as TE's binding does: given no workspace, TE only says how much it needs."""
    library = open_library()
    sm_count = torch.cuda.get_device_properties(device).multi_processor_count
    if not 0 <= sm_margin < sm_count:
        raise ValueError(f"sm_margin is {sm_margin}, expected 0 to {sm_count - 1}")
    stream = ctypes.c_void_p(torch.cuda.current_stream(device).cuda_stream)

    with torch.cuda.device(device), ExitStack() as cleanup:
        leading = [handle_of(a, cleanup) if isinstance(a, torch.Tensor) else a for a in arguments]
        trailing = (sm_count - sm_margin, ctypes.c_bool(zero_centered_gamma), stream)
        query = handle_of(None, cleanup)
        function(*leading, query, *trailing)
        needed = library.nvte_tensor_shape(query)
        workspace = torch.empty(needed.sizes[: needed.dimensions], dtype=torch.uint8, device=device)
        function(*leading, handle_of(workspace, cleanup), *trailing)
