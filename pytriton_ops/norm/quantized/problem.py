"""The quantised norm's arguments, their checks, and the results that follow from them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch

from pytriton_ops.norm.problem import ForwardProblem, Options
from pytriton_ops.runtime.checks import check_dtype, check_info
from pytriton_ops.runtime.problem import Number, Problem, TensorInfo, TensorSpec

Scaling = Literal["delayed", "current", "block", "mxfp8"]

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
PER_TENSOR = ("delayed", "current")
SPANS = {"block": 128, "mxfp8": 32}  # how many values share a scale
LINE_PADDING = {"block": 4, "mxfp8": 128}  # scales are stored for a multiple of so many lines


class Recipe(NamedTuple):
    """How the norm's output is quantised. Each field is an argument of the operator."""

    scaling: Scaling
    fp8_dtype: torch.dtype
    rowwise: bool
    columnwise: bool
    amax_group: str | None
    power_of_two_scales: bool | None
    swizzled_scales: bool


@dataclass(frozen=True)
class QuantizedProblem(Problem):
    """Its results are the fields of `QuantizedNorm`, but a per-tensor scale comes only once."""

    x: TensorInfo
    residual: TensorInfo | None
    weight: TensorInfo | None
    scale: TensorInfo | None
    amax: TensorInfo | None
    eps: Number
    amax_epsilon: Number
    recipe: Recipe
    options: Options

    @property
    def device(self) -> torch.device:
        return self.x.device

    @property
    def requested_backend(self) -> str | None:
        return self.options.backend

    @property
    def norm(self) -> ForwardProblem:
        """The norm whose output is cast. Only delayed scaling casts it unrounded."""
        options = self.options
        if self.recipe.scaling == "delayed":
            options = options._replace(out_dtype=torch.float32)
        return ForwardProblem(self.x, self.residual, None, self.weight, None, self.eps, options)

    @property
    def power_of_two_scales(self) -> bool:
        asked = self.recipe.power_of_two_scales
        return self.recipe.scaling == "block" if asked is None else bool(asked)

    @property
    def largest_scale(self) -> float:
        """What stands in for a scale that overflows."""
        dtype = self.norm.out_dtype if self.recipe.scaling == "block" else torch.float32
        return min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)

    def why_unsupported(self) -> str | None:
        return why_no_fp8(self.device) or self.norm.why_unsupported()

    def check(self) -> None:
        norm, recipe = self.norm, self.recipe
        norm.check()
        check_dtype("out_dtype is", self.options.out_dtype or torch.float32)
        check_dtype("fp8_dtype is", recipe.fp8_dtype, FP8_DTYPES)
        if not (recipe.rowwise or recipe.columnwise):
            raise ValueError("rowwise and columnwise are both False; expected at least one copy")
        self._check_options_apply()
        for name, info in (("scale", self.scale), ("amax", self.amax)):
            if recipe.scaling == "delayed" and not info:
                raise ValueError(f"{name} is None; expected a tensor, since scaling is 'delayed'")
            check_info(info, [torch.float32], self.device)
            if info and info.elements != 1:
                raise ValueError(f"{name} has shape {info.shape}; expected one element")
        span = SPANS["mxfp8"]
        if recipe.scaling == "mxfp8" and (norm.rows % span or norm.hidden % span):
            raise ValueError(
                f"x has shape {self.x.shape}, which is {norm.rows} rows of {norm.hidden}; "
                f"expected multiples of {span}, since scaling is 'mxfp8'"
            )

    def _check_options_apply(self) -> None:
        recipe = self.recipe
        for name, is_given, scalings in (
            ("scale", self.scale is not None, ["delayed"]),
            ("amax", self.amax is not None, ["delayed"]),
            ("amax_group", recipe.amax_group is not None, ["current"]),
            ("amax_epsilon", not self.amax_epsilon.is_zero, ["current", "block"]),
            ("power_of_two_scales", recipe.power_of_two_scales is not None, ["current", "block"]),
            ("swizzled_scales", recipe.swizzled_scales, ["mxfp8"]),
        ):
            if is_given and recipe.scaling not in scalings:
                raise ValueError(
                    f"{name} is given, but scaling is {recipe.scaling!r}; "
                    f"expected it only with {' or '.join(map(repr, scalings))}"
                )

    def results(self) -> tuple[TensorSpec | None, ...]:
        norm, recipe = self.norm, self.recipe
        rows, hidden = norm.rows, norm.hidden
        one_float = TensorSpec((1,), torch.float32)
        data = TensorSpec(self.x.shape, recipe.fp8_dtype)
        columnwise_data = TensorSpec((hidden, rows), recipe.fp8_dtype)
        scales, columnwise_scales = one_float, None
        if recipe.scaling == "block":
            scales = TensorSpec((_blocks(hidden, 128), round_up(rows, 4)), torch.float32)
            columnwise_scales = TensorSpec((_blocks(rows, 128), round_up(hidden, 4)), torch.float32)
        elif recipe.scaling == "mxfp8":
            columnwise_data = data
            scales = TensorSpec((round_up(rows, 128), 4 * _blocks(hidden, 128)), torch.uint8)
            columnwise_scales = TensorSpec(
                (4 * _blocks(rows, 128), round_up(hidden, 128)), torch.uint8
            )
        return (
            data if recipe.rowwise else None,
            scales if recipe.rowwise or recipe.scaling in PER_TENSOR else None,
            columnwise_data if recipe.columnwise else None,
            columnwise_scales if recipe.columnwise else None,
            *norm.results()[1:3],
            one_float if recipe.scaling == "current" else None,
        )


def why_no_fp8(device: torch.device) -> str | None:
    """Why a GPU lacks the instruction that converts to FP8, if it does."""
    if device.type == "cuda" and (version := torch.cuda.get_device_capability(device)) < (8, 9):
        return f"{device} is sm_{version[0]}{version[1]}, and FP8 needs sm_89 or later"
    return None


def round_up(size: int, multiple: int) -> int:
    return _blocks(size, multiple) * multiple


def _blocks(size: int, span: int) -> int:
    """With no negative step, which a compiler's symbolic sizes take badly."""
    return (size + span - 1) // span
