"""The RMSNorm module, a drop-in for Transformer Engine's."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from pytriton_ops.nn import stored_state, te_arguments
from pytriton_ops.nn.main_grad import main_grad_of
from pytriton_ops.nn.module_sum import exact_sum_of
from pytriton_ops.nn.output_dtype import OUTPUT_DTYPES
from pytriton_ops.norm.call import check_settings, normalize
from pytriton_ops.norm.problem import Options, Rounding, check_group_size
from pytriton_ops.runtime import torch_private
from pytriton_ops.runtime.backends import Backend
from pytriton_ops.runtime.checks import check_is_tensor
from pytriton_ops.runtime.gradient_sink import GradientSink

_EXTRA_STATE = "_extra_state"
_NOT_ATTRIBUTES = "out_dtype", "residual_dtype", "sm_margin", "layout_independent"
GATE_OPTIONS = "activation", "gate_first"


class _Call(NamedTuple):
    """The attributes as a call reads them. A Module's own lookups are slow."""

    out_dtype_of: Callable[[Tensor, Tensor | None], torch.dtype]
    eps: float
    options: Options
    returns_residual: bool
    has_sink: bool


class RMSNorm(nn.Module):
    """y = x / sqrt(mean(x²) + eps) * weight, with the arguments and defaults of `te.RMSNorm`.

    Args:
        normalized_shape: The last dimensions of the input, over which the mean runs.
        eps: 0 or more.
        sequence_parallel: Copied to `weight.sequence_parallel`, which Megatron reads.
        params_dtype: TE's old name for `dtype`.
        zero_centered_gamma: Multiply by 1 + weight, and start the weight at 0.
        hidden_size: TE's old name for `normalized_shape`.
        device: By default the current GPU, if there is one.
        dtype: The weight's; by default torch's default dtype.
        sm_margin: How many SMs the backward leaves free: an int, or a dict by stage.
        elementwise_affine: False gives a norm without a weight.
        group_size: The mean runs over each run of this many columns. See `rms_norm`.
        rounding: Where to round on the way, in order to match a model's own code. See `rms_norm`.
        output_dtype: "te" (the autocast dtype, else the weight's), "input", "weight", "promoted"
            (that of input * weight) or "torch" (that of `torch.nn.RMSNorm`).
        returns_residual: Return (y, x), and add x's second gradient inside the backward kernel.
        extra_state: Whether the state dict has TE's empty `_extra_state`. Loading never needs it.
        fuse_wgrad_accumulation: Add the weight's gradient straight to an fp32 `weight.main_grad`.
        exact_weight_grad: Sum the weight's gradient exactly, the same for any split of the rows.
        backend: "cuda", "triton" or "torch". By default `PYTRITON_OPS_BACKEND`, else the best.
    """

    weight: Any  # a Parameter, or None
    _last_call: _Call | None = None  # until an attribute changes
    # The options that are attributes of the same names.
    _OPTIONS: ClassVar[tuple[str, ...]] = tuple(
        name for name in Options._fields if name not in (*_NOT_ATTRIBUTES, *GATE_OPTIONS)
    )

    def __init__(
        self,
        normalized_shape: Iterable[int] | int | None = None,
        eps: float = 1e-5,
        sequence_parallel: bool | None = None,
        params_dtype: torch.dtype | None = None,
        zero_centered_gamma: bool = False,
        hidden_size: int | None = None,
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        sm_margin: int | Mapping[str, int] = 0,
        elementwise_affine: bool = True,
        group_size: int | None = None,
        rounding: Rounding = "once",
        output_dtype: str = "te",
        returns_residual: bool = False,
        extra_state: bool = True,
        fuse_wgrad_accumulation: bool = False,
        exact_weight_grad: bool = False,
        backend: Backend | None = None,
    ) -> None:
        super().__init__()
        shape = te_arguments.read_shape(normalized_shape, hidden_size)
        dtype = te_arguments.read_dtype(dtype, params_dtype)
        device = te_arguments.default_device() if device is None else torch.device(device)
        self.zero_centered_gamma = zero_centered_gamma
        self.group_size = group_size
        self.rounding = rounding
        self.backend = backend
        check_settings(eps, **{name: getattr(self, name) for name in RMSNorm._OPTIONS})
        check_group_size(group_size, math.prod(shape))
        if sequence_parallel not in (None, False, True):
            raise TypeError(
                f"sequence_parallel is {sequence_parallel!r}; expected True, False or None"
            )
        if output_dtype not in OUTPUT_DTYPES:
            raise ValueError(
                f"output_dtype is {output_dtype!r}; expected one of {list(OUTPUT_DTYPES)}"
            )
        if zero_centered_gamma and not elementwise_affine:
            raise ValueError(
                "zero_centered_gamma is True but elementwise_affine is False; expected a weight"
            )

        self.normalized_shape = shape
        self.eps = eps
        self.sequence_parallel = sequence_parallel
        self.elementwise_affine = elementwise_affine
        self.output_dtype = output_dtype
        self.returns_residual = returns_residual
        self.extra_state = extra_state
        self.fuse_wgrad_accumulation = fuse_wgrad_accumulation
        self.exact_weight_grad = exact_weight_grad
        self._sm_margins = te_arguments.read_sm_margins(sm_margin)
        self._init_is_deferred = device.type == "meta"
        weight = self._new_weight(dtype, device) if elementwise_affine else None
        self.register_parameter("weight", weight)

    def forward(self, input: Tensor) -> Any:
        """y, or (y, input) with `returns_residual`."""
        return self._normalize(input, None)

    def _normalize(self, x: Tensor, gate: Tensor | None) -> Any:
        if not isinstance(x, Tensor):
            check_is_tensor("input", x)
        # Module.__getattr__ is slow, but a parametrised weight is found only there.
        weight: Tensor | None = self._parameters.get("weight")
        run: Callable[..., Any] = normalize
        if weight is None and (weight := self.weight) is None:
            run = self._normalize_without_weight
        call = None if is_dynamo_compiling() else self._last_call
        if call is None or call.out_dtype_of(x, weight) is not call.options.out_dtype:
            if self._init_is_deferred and weight is not None and weight.is_meta and not x.is_meta:
                weight = self._materialize(x.device)
            call = self._read_attributes(x, weight)
        _, eps, options, returns_residual, has_sink = call
        sink = self._gradient_sink(weight) if has_sink else None
        return run(x, None, gate, weight, sink, eps, options, returns_residual and gate is None)

    def _read_attributes(self, x: Tensor, weight: Tensor | None) -> _Call:
        out_dtype_of = OUTPUT_DTYPES[self.output_dtype]
        options = Options(
            out_dtype=out_dtype_of(x, weight),
            # The forward's blocks are short-lived, so they hold no SM back from communication.
            sm_margin=self._sm_margins["backward"],
            **{name: getattr(self, name) for name in self._OPTIONS},
        )
        has_sink = self.exact_weight_grad or self.fuse_wgrad_accumulation
        call = _Call(out_dtype_of, self.eps, options, self.returns_residual, has_sink)
        if not torch.compiler.is_compiling() and not self._init_is_deferred:
            self.__dict__["_last_call"] = call
        return call

    def __setattr__(self, name: str, value: Any) -> None:
        self.__dict__.pop("_last_call", None)
        super().__setattr__(name, value)
        if name == "_is_hf_initialized" and value and self.zero_centered_gamma:
            self._centre_what_transformers_initialised()

    @torch.no_grad()
    def _centre_what_transformers_initialised(self) -> None:
        """It fills the weight of any class named RMSNorm with ones, and then marks the module."""
        weight = self._parameters.get("weight")
        if weight is not None and not getattr(weight, "_is_hf_initialized", False):  # if loaded
            values = torch_private.local_part(weight)
            values.masked_fill_((values == 1).all(), 0)

    def _gradient_sink(self, weight: Tensor | None) -> GradientSink | None:
        if weight is None or not weight.requires_grad:
            return None
        return exact_sum_of(self) if self.exact_weight_grad else main_grad_of(weight)

    def _normalize_without_weight(
        self, x: Tensor, residual: None, gate: Tensor | None, *rest: Any
    ) -> Any:
        shape = self.normalized_shape
        if x.shape[x.dim() - len(shape) :] != shape:
            raise ValueError(
                f"input has shape {tuple(x.shape)}; expected it to end in normalized_shape, {shape}"
            )
        if len(shape) <= 1:  # replace_rmsnorm leaves it empty for a norm that took any width
            return normalize(x, residual, gate, *rest)
        # With no weight to give the shape, the functions take the mean over one dimension.
        if gate is not None:
            check_is_tensor("gate", gate)
            if gate.shape != x.shape:
                raise ValueError(f"gate has shape {tuple(gate.shape)}; expected {tuple(x.shape)}")
            gate = gate.flatten(-len(shape))
        results = normalize(x.flatten(-len(shape)), residual, gate, *rest)
        if isinstance(results, tuple):
            return tuple(result.unflatten(-1, shape) for result in results)
        return results.unflatten(-1, shape)

    def reset_parameters(self, defer_init: bool | None = None) -> None:
        """Sets the weight to 1, or 0 if zero-centred. One on the meta device gets memory."""
        if defer_init is not None:
            te_arguments.warn_deprecated("defer_init", 'device="meta"')
        if defer_init or self.weight is None:
            return
        if self.weight.is_meta:
            self._materialize(te_arguments.default_device())
        else:
            nn.init.constant_(self.weight, self._initial_value)
        if self.sequence_parallel is not None:
            self.weight.sequence_parallel = self.sequence_parallel

    @property
    def _initial_value(self) -> float:
        return 0.0 if self.zero_centered_gamma else 1.0

    def _new_weight(self, dtype: torch.dtype, device: torch.device) -> nn.Parameter:
        values = torch.full(self.normalized_shape, self._initial_value, dtype=dtype, device=device)
        return nn.Parameter(values)

    def _materialize(self, device: torch.device) -> Tensor:
        """The Parameter stays the same object, since an optimizer may already hold it."""
        weight = self.weight
        with torch.inference_mode(False):  # the first forward may be an evaluation
            values = torch.full_like(weight, self._initial_value, device=device)
            swap = torch_private.never_compiled(torch_private.swap_contents)
            swap(weight, nn.Parameter(values, weight.requires_grad))
        self.weight = weight
        return weight

    def extra_repr(self) -> str:
        usual = {
            **{name: Options._field_defaults[name] for name in RMSNorm._OPTIONS},
            "elementwise_affine": True,
            "output_dtype": "te",
            "returns_residual": False,
            "fuse_wgrad_accumulation": False,
            "exact_weight_grad": False,
        }
        changed = [name for name, value in usual.items() if getattr(self, name) != value]
        settings = [f"{name}={getattr(self, name)!r}" for name in ["eps", *changed]]
        return ", ".join([str(self.normalized_shape), *settings])

    # Checkpoints.

    def get_extra_state(self) -> Tensor:
        """What TE writes for a norm. Its other modules keep their FP8 state here."""
        return torch.empty(0, dtype=torch.uint8, device="cpu")

    def set_extra_state(self, state: Any) -> None:
        """A norm has none to restore."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not self.extra_state:
            destination.pop(prefix + _EXTRA_STATE, None)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        with self._changing_weight():
            super()._load_from_state_dict(
                {prefix + _EXTRA_STATE: None, **state_dict}, prefix, *rest
            )

    # Every way in which torch makes a new Parameter drops its attributes. A lost flag would leave
    # the gradient unsummed over tensor-parallel ranks, with no error.

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        with self._changing_weight():
            super().register_parameter(name, param)
        # Made ahead of the forward, where it would break a compiled graph. It stays on its device,
        # since FSDP2's offloading comes by here between a forward and its backward.
        exact_sum_of(self, moves=False)

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        with self._changing_weight():
            super()._apply(fn, recurse)
        exact_sum_of(self)
        return self

    def __getstate__(self) -> dict[str, Any]:
        state = {**super().__getstate__(), "_weight_flag": self._sequence_parallel_flag()}
        state.pop("_last_call", None)
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(stored_state.migrated(state, self._OPTIONS))
        self._flag_weight(self.__dict__.pop("_weight_flag", None))
        exact_sum_of(self, moves=False)

    @contextmanager
    def _changing_weight(self) -> Iterator[None]:
        flag = self._sequence_parallel_flag()
        yield
        self._flag_weight(flag)
        weight: Tensor | None = self._parameters.get("weight")
        if weight is not None and not weight.is_meta:
            self._init_is_deferred = False  # if it returns to meta, its values are not ours to make

    def _sequence_parallel_flag(self) -> bool | None:
        return getattr(self._parameters.get("weight"), "sequence_parallel", self.sequence_parallel)

    def _flag_weight(self, flag: bool | None) -> None:
        weight: Any = self._parameters.get("weight")
        if flag is not None and weight is not None:
            weight.sequence_parallel = flag

    # The rest of TE's interface.

    fwd_rmsnorm_sm_margin = te_arguments.deprecated_margin("fwd_rmsnorm_sm_margin", "forward")
    bwd_rmsnorm_sm_margin = te_arguments.deprecated_margin("bwd_rmsnorm_sm_margin", "backward")
    inf_rmsnorm_sm_margin = te_arguments.deprecated_margin("inf_rmsnorm_sm_margin", "inference")

    def fast_setattr(self, name: str, value: Any) -> None:
        """Sets an attribute that is no parameter, buffer or module."""
        self.__dict__.update({name: value}, _last_call=None)

    def reset_rms_norm_parameters(self) -> None:
        te_arguments.warn_deprecated("reset_rms_norm_parameters", "reset_parameters")
        self.reset_parameters()
