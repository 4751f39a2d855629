"""Runs the quantised norm, and holds its bytes to our plain norm followed by the recipe."""

import torch

from pytriton_ops import add_rms_norm, quantized_rms_norm, rms_norm_forward
from tests.norm.inputs import BF16, normal, random_inputs
from tests.oracles import fp8_recipes
from tests.support.accuracy import assert_same_bits
from tests.support.device import record

SCALINGS = ("delayed", "current", "block", "mxfp8")
ROWS, TILES, TRANSPOSE = "quantized_norm_rows", "quantized_norm_tiles", "quantized_transpose"
HAS_FP8 = torch.cuda.get_device_capability() >= (8, 9)
_OF_NORM = ("zero_centered_gamma", "rounding", "out_dtype")
_OF_RECIPE = ("fp8_dtype", "amax_epsilon", "power_of_two_scales", "swizzled_scales")


def inputs(*shape, dtype=BF16):
    """x and the weight. Neighbouring blocks differ in size, so that a misplaced scale shows.

    The usual shape is ragged in both directions, and tests share it so as to share its kernels.
    """
    x, weight, _ = random_inputs(*(shape or (160, 224)), dtype=dtype)
    of_columns = (2 * normal(x.shape[-1] // 32 + 1, seed=3)).exp().repeat_interleave(32)
    spikes = (2 * normal(*x.shape, seed=4)).exp()
    return (x * spikes).to(dtype), (weight * of_columns[: len(weight)]).to(dtype)


def state_for(scaling, scale=37.5, amax=0.0):
    """The tensors that delayed scaling needs."""
    if scaling != "delayed":
        return {}
    return {"scale": torch.tensor([scale]).cuda(), "amax": torch.tensor([amax]).cuda()}


def kernels_of(scaling, columnwise):
    if scaling == "current":
        return [ROWS, TILES]
    return [ROWS, TRANSPOSE if scaling == "delayed" else TILES][: 1 + columnwise]


def plain_norm(x, weight, eps, backend, scaling, options):
    """y as a matrix, rstd and the sum, from the same backend."""
    of_norm = {name: options[name] for name in _OF_NORM if name in options}
    if scaling == "delayed":
        of_norm["out_dtype"] = torch.float32
    summed = None
    if (residual := options.get("residual")) is not None:
        dtype = options.get("residual_dtype")
        y, summed = add_rms_norm(
            x, residual, weight, eps, residual_dtype=dtype, backend=backend, **of_norm
        )
        rstd = None
    else:
        y, rstd = rms_norm_forward(x, weight, eps, backend=backend, **of_norm)
    return y.flatten(-(1 if weight is None else weight.dim())).flatten(0, -2), rstd, summed


def run_and_check(x, weight, backend, scaling, eps=1e-5, **options):
    options = {"rowwise": True, "columnwise": True, **state_for(scaling), **options}
    amax_before = options["amax"].clone() if scaling == "delayed" else None
    with record() as seen:
        q = quantized_rms_norm(x, weight, eps, scaling=scaling, backend=backend, **options)
    if x.numel():
        launched = [] if backend == "torch" else kernels_of(scaling, options["columnwise"])
        assert seen.kernel_names == launched

    y, rstd, summed = plain_norm(x, weight, eps, backend, scaling, options)
    of_recipe = {name: options[name] for name in (*_OF_RECIPE, "scale") if name in options}
    expected = getattr(fp8_recipes, scaling)(y.cpu(), **of_recipe)
    assert_copies(q, expected, scaling, options["rowwise"], options["columnwise"])
    assert q.data is None or q.data.shape == x.shape
    for data in (q.data, q.columnwise_data):
        assert data is None or data.dtype == options.get("fp8_dtype", torch.float8_e4m3fn)

    if summed is None:
        assert q.residual is None
        assert_same_bits(q.rstd, rstd)
    else:
        assert_same_bits(q.residual, summed)
    if scaling == "delayed":
        assert_same_bits(options["amax"], torch.maximum(amax_before, fp8_recipes.amax_of(y)))
    if scaling == "current":
        assert_same_bits(q.amax, fp8_recipes.amax_of(y))
    return q


def assert_copies(q, expected, scaling, rowwise=True, columnwise=True):
    is_per_tensor = scaling in ("delayed", "current")
    wanted = rowwise, rowwise or is_per_tensor, columnwise, columnwise
    for name, is_wanted in zip(expected._fields, wanted, strict=True):
        found, true = getattr(q, name), getattr(expected, name)
        if not is_wanted:
            assert found is None, name
            continue
        assert found.is_contiguous(), name
        if name == "data" or (name == "columnwise_data" and scaling == "mxfp8"):
            found = found.view(true.shape)  # these have x's shape
        assert_same_bits(found.view(torch.uint8) if name.endswith("data") else found, true)
