"""Turns the attributes of a norm that an earlier release pickled into those of this one."""

from collections.abc import Sequence
from typing import Any

from pytriton_ops.norm.problem import Options

# Release 0.1 kept a replaced norm's `_probed_values` as a list. Only a gated norm has the last two.
_LISTED = """eps zero_centered_gamma group_size rounding round_before_weight output_dtype
    returns_residual fuse_wgrad_accumulation exact_weight_grad activation gate_first"""


def migrated(state: dict[str, Any], options: Sequence[str]) -> dict[str, Any]:
    """An option that the state lacks gets its default."""
    state = {**{name: Options._field_defaults[name] for name in options}, **state}
    if state.pop("round_before_weight", False):
        state["rounding"] = "before_weight"
    if probed := state.get("_probed_values"):
        if isinstance(probed, list):
            probed = dict(zip(_LISTED.split(), probed, strict=False))
        state["_probed_values"] = migrated(probed, [name for name in options if name != "backend"])
    return state
