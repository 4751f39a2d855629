"""Reads an operator's arguments off its problem's fields.

The schema, the checks of types and the cache key all follow from that one declaration.
"""

import dataclasses
import types
import typing
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Annotated, Any, Literal, NamedTuple

import torch
from torch import Tensor

from pytriton_ops import _C
from pytriton_ops.runtime import checks
from pytriton_ops.runtime.problem import WIDEST_ACCESS, Integer, Number, Problem, TensorInfo

_REQUIRED = dataclasses.MISSING
_SCHEMA_TYPES = {
    TensorInfo: "Tensor",
    list[TensorInfo]: "Tensor[]",
    Number: "float",
    Integer: "SymInt",
    int: "SymInt",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
}
_KINDS = {
    "Tensor": _C.Kind.TENSOR,
    "Tensor?": _C.Kind.OPTIONAL_TENSOR,
    "Tensor[]": _C.Kind.TENSOR_LIST,
}


class Parameter(NamedTuple):
    name: str
    label: str  # what the user calls it
    type: str  # as a schema spells it, without the question mark
    is_optional: bool
    default: Any
    choices: tuple[str, ...] = ()
    per_call: Any = None  # Number or Integer
    record: Any = None  # a NamedTuple of options ...
    fields: tuple["Parameter", ...] = ()  # ... and its fields

    @classmethod
    def of(cls, name: str, hint: Any, default: Any, labels: Mapping[str, str]) -> "Parameter":
        is_optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
        hint = typing.get_args(hint)[0] if is_optional else hint
        label = labels.get(name, name)
        if typing.get_origin(hint) is Literal:
            return cls(name, label, "str", is_optional, default, typing.get_args(hint))
        if typing.get_origin(hint) is Annotated:
            return cls(name, label, "str", is_optional, default, typing.get_args(hint)[1])
        if hint in _SCHEMA_TYPES:
            per_call = hint if hint in (Number, Integer) else None
            return cls(name, label, _SCHEMA_TYPES[hint], is_optional, default, per_call=per_call)
        fields = tuple(
            cls.of(field, field_hint, hint._field_defaults.get(field, _REQUIRED), labels)
            for field, field_hint in typing.get_type_hints(hint, include_extras=True).items()
        )
        return cls(name, label, "record", False, default, record=hint, fields=fields)

    @property
    def kind(self) -> _C.Kind:
        other = _C.Kind.NUMBER if self.per_call else _C.Kind.OPTION
        return _KINDS.get(self.type + "?" * self.is_optional, other)

    def check(self, value: Any) -> None:
        if value is None and self.is_optional:
            return
        if self.type == "Tensor":
            checks.check_is_local(self.label, value)
        elif self.type == "Tensor[]":
            for index, item in enumerate(value):
                checks.check_is_local(f"{self.label}[{index}]", item)
        elif self.type == "float":
            checks.check_number(self.label, value)
        elif self.type == "bool":
            checks.check_flag(self.label, value)
        elif self.type == "SymInt" and not isinstance(value, (int, torch.SymInt)):
            checks.refuse_type(self.label, value, "an int")
        elif self.type == "ScalarType" and not isinstance(value, torch.dtype):
            checks.refuse_type(self.label, value, "a torch.dtype")
        elif self.choices:
            allowed = (*self.choices, None) if self.is_optional else self.choices
            checks.check_choice(self.label, value, allowed)
        elif self.type == "record":
            for field, item in zip(self.fields, value, strict=True):
                field.check(item)

    def describe(self, value: Any, describe_tensor: Callable[[Tensor, str], TensorInfo]) -> Any:
        if self.type == "Tensor" and value is not None:
            return describe_tensor(value, self.label)
        if self.type == "Tensor[]":
            return [describe_tensor(item, f"{self.label}[{i}]") for i, item in enumerate(value)]
        if self.per_call is not None:
            return self.per_call(self.label, isinstance(value, (int, float)) and value == 0)
        return value


class Signature:
    """An operator's arguments are its problem's fields, with records spelled out field by field.

    Args:
        labels: The names that the public functions have for some arguments, for errors.
        without: Optional tensors that this operator does not take.
    """

    def __init__(
        self, problem: type[Problem], labels: Mapping[str, str], without: Collection[str]
    ) -> None:
        hints = typing.get_type_hints(problem, include_extras=True)
        self._problem = problem
        self._absent = dict.fromkeys(without)
        self.parameters = tuple(
            Parameter.of(field.name, hints[field.name], field.default, labels)
            for field in dataclasses.fields(problem)  # type: ignore[arg-type]
            if field.name not in without
        )
        self._flat = tuple(leaf for each in self.parameters for leaf in each.fields or (each,))

    def schema(self, results: int, mutates: Mapping[str, str]) -> str:
        def spelled(parameter: Parameter) -> str:
            kind = mutates.get(parameter.name, parameter.type + "?" * parameter.is_optional)
            default = "" if parameter.default is _REQUIRED else f"={parameter.default!r}"
            return f"{kind} {parameter.name}{default}"

        return f"({', '.join(map(spelled, self._flat))}) -> ({', '.join(['Tensor'] * results)})"

    def named(self, name: str) -> Parameter:
        return next(parameter for parameter in self.parameters if parameter.name == name)

    def check_types(self, arguments: Sequence[Any]) -> None:
        for parameter, value in zip(self.parameters, arguments, strict=True):
            parameter.check(value)

    def flattened(self, arguments: Sequence[Any]) -> list[Any]:
        """As the registered operator takes them."""
        flat: list[Any] = []
        for parameter, value in zip(self.parameters, arguments, strict=True):
            flat.extend(value if parameter.fields else [value])
        return flat

    def regrouped(self, flat: Sequence[Any]) -> list[Any]:
        """torch leaves out the last arguments where they have their defaults."""
        values = iter([*flat, *(each.default for each in self._flat[len(flat) :])])
        return [
            each.record(*[next(values) for _ in each.fields]) if each.fields else next(values)
            for each in self.parameters
        ]

    def problem(self, arguments: Sequence[Any], *, with_addresses: bool = False) -> Problem:
        """The problem that these arguments pose, once it has been checked."""
        describe_tensor = _with_address if with_addresses else TensorInfo.of
        described = {
            parameter.name: parameter.describe(value, describe_tensor)
            for parameter, value in zip(self.parameters, arguments, strict=True)
        }
        problem = self._problem(**described, **self._absent)
        problem.check()
        return problem

    def data(self, arguments: Sequence[Any]) -> dict[str, Any]:
        """The tensors and numbers by name: what a problem leaves out."""
        return self._absent | {
            parameter.name: value
            for parameter, value in zip(self.parameters, arguments, strict=True)
            if parameter.per_call is not None or parameter.type.startswith("Tensor")
        }


def _with_address(tensor: Tensor, name: str) -> TensorInfo:
    if tensor.numel() and not tensor.is_meta and not tensor.untyped_storage().nbytes():
        raise RuntimeError(
            f"{name} has shape {tuple(tensor.shape)} but its storage was freed; expected a tensor "
            "that holds its values, until the backward pass if that needs them"
        )
    return TensorInfo.of(tensor, name, tensor.data_ptr() % WIDEST_ACCESS)
