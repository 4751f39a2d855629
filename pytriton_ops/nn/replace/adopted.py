"""What a replaced norm does. These classes stand before the original class among its bases.

The original keeps its other methods and its `isinstance`. Its forward, which the probe has shown to
compute the same, runs wherever ours cannot or should not.
"""

import os
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_compiling, is_dynamo_compiling

from pytriton_ops.nn.gated_rms_norm import GatedRMSNorm
from pytriton_ops.nn.replace import forwards, linear_attention
from pytriton_ops.nn.replace.entry import holds_float64, new_forward
from pytriton_ops.nn.rms_norm import GATE_OPTIONS, RMSNorm
from pytriton_ops.runtime import torch_private
from pytriton_ops.runtime.backends import BACKEND_VARIABLE, Refusal, fall_back

if TYPE_CHECKING:
    from pytriton_ops.integrations.part import Part

# Not every Exception: checkpointing raises one of its own to end a recomputation early.
_BAD_INPUT = (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError)


class Adopted(RMSNorm):
    _original: type[nn.Module]
    _original_forward: Callable[..., Any]
    _input_names: tuple[str, ...]
    _names_read: frozenset[str]
    _our_forward: Callable[..., Any] = RMSNorm.forward

    # The original knows nothing of a change to these, and then no longer runs.
    _PROBED: ClassVar[tuple[str, ...]] = (
        "eps",
        *[name for name in RMSNorm._OPTIONS if name != "backend"],
        "output_dtype",
        "returns_residual",
        "fuse_wgrad_accumulation",
        "exact_weight_grad",
    )
    _probed_values: dict[str, Any] | None = None  # None where it never runs
    _eps_follows_dtype = False  # as for torch's eps of None
    _differs_from_probe = False  # an attribute of the original's has changed, so only it can run
    _part: "Part | None" = None  # where its calls are counted

    __jit_ignored_attributes__: ClassVar[list[str]] = ["_part"]
    __jit_unused_properties__: ClassVar[list[str]] = [
        name for name, member in vars(RMSNorm).items() if isinstance(member, property)
    ]

    # Distributed checkpointing asks the class whether there is an `_extra_state` key.
    get_extra_state = nn.Module.get_extra_state

    @staticmethod
    def kernel_condition(_module: nn.Module) -> bool:
        """Keeps transformers from binding a Hub layer's forward at each `train()` and `eval()`."""
        return False

    __repr__ = nn.Module.__repr__  # the original's own would hide the next method

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, by pytriton_ops"

    def __setattr__(self, name: str, value: Any) -> None:
        """The original's attributes go on meaning what they meant."""
        if name == "casting_mode":
            self._give_way_to_liger()
            return setattr(self, name, value)
        if name in (names_of_eps := self._names_of_eps()):
            vars(self).update(dict.fromkeys(names_of_eps, value))
            if self._probed_values is not None:
                self._probed_values = {**self._probed_values, "eps": value}
        elif self._changes_the_original(name, value):
            if not self._original_can_run():
                raise AttributeError(
                    f"{name} is set to {value!r}, which this replaced norm cannot follow; expected "
                    "it to be set before replace_rmsnorm, or after the report's undo()"
                )
            self._differs_from_probe = True
        if name == "eps":
            vars(self)["_eps_follows_dtype"] = False
        super().__setattr__(name, value)

    def _give_way_to_liger(self) -> None:
        """Liger binds its forward unseen, through `__dict__`, just after it sets this attribute."""
        warnings.warn(
            "Liger's norms displace those of pytriton_ops. To keep ours, replace them after Liger "
            'is applied, or give Trainer liger_kernel_config={"rms_norm": False}',
            stacklevel=3,
        )
        ours = type(self).forward
        vars(self).pop("_part", None)
        object.__setattr__(self, "__class__", self._original)
        forwards.rebind(self, ours, type(self).forward)

    def _names_of_eps(self) -> list[str]:
        """Ours and the original's, such as `variance_epsilon`, if that reads one at all."""
        read, held = self._names_read, vars(self)
        theirs = [name for name in read if "eps" in name and held.get(name, ()) == held.get("eps")]
        return ["eps", *theirs] if theirs else []

    def _changes_the_original(self, name: str, value: Any) -> bool:
        if name in self._PROBED or name == "weight" or name not in self._names_read:
            return False
        old = getattr(self, name, value)
        if isinstance(old, int | float | str | tuple) and isinstance(value, type(old) | int):
            return old != value
        return old is not value

    def _run_uncommon(self, inputs: tuple[Any, ...], is_traced: bool) -> Any:
        if self._differs_from_probe:
            return self._as_changed_original(inputs)
        if is_traced and self._is_left_to_tracer():
            return self._original_forward(*inputs)
        if self._eps_follows_dtype and holds_float64(inputs[0]):
            return self._in_float64(inputs)
        try:
            result = self._our_forward(*inputs)
        except (TypeError, ValueError) as error:
            return self._run_what_was_refused(inputs, error)
        self._count(None)
        return result

    def _count(self, why_not_on_kernels: str | None) -> None:
        """Any call but an eager one of our forward. The compiler must not see the part."""
        if is_dynamo_compiling():
            torch_private.call_unguarded(self, "_note_traced", why_not_on_kernels)
        elif why_not_on_kernels is None or is_compiling() or torch_private.is_jit_tracing():
            self._note_traced(why_not_on_kernels)
        elif self._part is not None:
            self._part.step_aside(why_not_on_kernels, warns=False)

    def _note_traced(self, why_not_on_kernels: str | None) -> None:
        if self._part is not None:
            self._part.note_traced(why_not_on_kernels)

    def _in_float64(self, inputs: tuple[Any, ...]) -> Any:
        self._count("the input is float64")
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), eps=torch.finfo(torch.float64).eps, _last_call=None)
        return twin._our_forward(*inputs)

    def _as_changed_original(self, inputs: tuple[Any, ...]) -> Any:
        if not self._original_can_run():
            raise RuntimeError(
                f"both an attribute of {self._original.__name__} and a setting of its replacement "
                "have changed, and no forward follows both; expected replace_rmsnorm in between"
            )
        self._fall_back(inputs, "an attribute of the norm has changed since it was replaced")
        return self._original_forward(*inputs)

    def _in_order(self, inputs: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, ...]:
        if "input" in named and not inputs:  # our own name for it
            named = dict(named)
            inputs = (named.pop("input"),)
        names = self._input_names[len(inputs) :][: len(named)]
        if set(names) != set(named):
            raise TypeError(
                f"forward was given {list(named)}; expected ({', '.join(self._input_names)})"
            )
        return *inputs, *[named[name] for name in names]

    def _original_can_run(self) -> bool:
        values = {name: getattr(self, name) for name in self._PROBED}
        return self._probed_values is not None and self._probed_values == values

    def _is_left_to_tracer(self) -> bool:
        """A compiler fuses the original's operators with their neighbours, which it cannot do
        with a kernel. And a saved graph of them opens where this package is not installed."""
        if self.backend is not None or _environment_names_a_backend():
            return False
        if not self._original_can_run():
            return False
        if is_compiling():
            self._count("the compiler fuses the model's own code with its neighbours")
        else:
            self._fall_back((), "a saved torch.jit.trace of its kernels would need this package")
        return True

    def _run_what_was_refused(self, inputs: tuple[Any, ...], error: Exception) -> Any:
        """Such as FX's proxies, complex numbers, or a shape that broadcasts with the weight."""
        if isinstance(error, Refusal):
            raise error
        proxies = [each for each in inputs if isinstance(each, fx.Proxy)]
        if proxies and (path := self._path_as_leaf(proxies[0].tracer)):
            return proxies[0].tracer.create_proxy("call_module", path, inputs, {})
        if not self._original_can_run():
            raise error
        try:
            result = self._original_forward(*inputs)
        except _BAD_INPUT as theirs:
            raise error from theirs
        reason = "FX traces through a norm that has hooks or is the root"
        self._fall_back(inputs, reason if proxies else "its kernels do not take such input")
        return result

    def _path_as_leaf(self, tracer: Any) -> str | None:
        """FX has already recorded the hooks and wrappers, which a leaf would run again."""
        if torch_private.has_hooks(self) or "forward" in vars(self):
            return None
        return tracer.path_of_module(self)

    def __prepare_scriptable__(self) -> nn.Module:
        if not self._original_can_run():
            raise RuntimeError(
                f"{self!r} cannot be scripted; expected the settings that replace_rmsnorm found"
            )
        self._fall_back((), "TorchScript cannot compile the calls of its kernels")
        self._last_call = None  # TorchScript would fail to find this tuple's type
        return self

    def _fall_back(self, inputs: tuple[Any, ...], reason: str) -> None:
        tensors = [
            each for each in (*inputs, self._parameters.get("weight")) if isinstance(each, Tensor)
        ]
        fall_back(self.backend, tensors[0].device if tensors else torch.device("cpu"), reason)
        self._count(reason) if inputs else self._note_traced(reason)


class AdoptedGated(Adopted, GatedRMSNorm):
    _our_forward = GatedRMSNorm.forward
    _PROBED = (*Adopted._PROBED, *GATE_OPTIONS)


class AdoptedKernel(Adopted):
    """For an original that is a kernel itself, and may take a residual as well."""

    _forward_without_residual = new_forward()

    def forward(self, *inputs: Any, **named: Any) -> Any:
        count = len(self._input_names)
        if not named and len(inputs) <= count:
            return self._forward_without_residual(*inputs)
        return self._run_options(inputs, named, count)

    def _run_options(self, inputs: tuple[Any, ...], named: dict[str, Any], count: int) -> Any:
        options = linear_attention.RESIDUAL_OPTIONS
        given = [*inputs[count:], *[named[name] for name in named if name in options]]
        if all(each is None or each is False for each in given):
            others = {name: named[name] for name in named if name not in options}
            return self._forward_without_residual(*inputs[:count], **others)
        if not self._original_can_run():
            raise RuntimeError(
                f"{self!r} was given one of {options}, which only its own forward takes; expected "
                "the settings that replace_rmsnorm found, since that forward follows no others"
            )
        self._count("it is given a residual, or asked for one")
        return self._original_forward(*inputs, **named)

    def _is_left_to_tracer(self) -> bool:
        return False


@torch_private.run_while_tracing
def _environment_names_a_backend() -> bool:
    return bool(os.environ.get(BACKEND_VARIABLE))
