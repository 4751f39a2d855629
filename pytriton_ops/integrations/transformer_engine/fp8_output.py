"""Decides whether a forward writes TE's quantised tensor itself."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor

from pytriton_ops.integrations import comparison
from pytriton_ops.integrations.part import NOT_CHECKED, Part
from pytriton_ops.integrations.transformer_engine import fp8_check, plain, recipes
from pytriton_ops.integrations.transformer_engine.conventions import Norm
from pytriton_ops.integrations.transformer_engine.recipes import Recipe
from pytriton_ops.integrations.transformer_engine.report import PatchReport, count

Forward = Callable[[Tensor, Tensor, float, Norm], list[Any]]


class Fp8Output:
    """One part with many checks, since the recipe, the width and the dtypes choose the kernel."""

    def __init__(self, part: Part, report: PatchReport) -> None:
        self._part, self._report = part, report
        self._differences: dict[tuple[Any, ...], str | None] = {}

    def choose_forward(
        self, x: Tensor, weight: Tensor, quantizer: Any, norm: Norm
    ) -> tuple[Forward | None, str | None]:
        """None if TE's own forward is the best that is left; and why it is not fused."""
        recipe = recipes.recipe_of(quantizer)
        if isinstance(recipe, str):
            reason, warns = recipe, True
        else:
            key = _key(x, weight, recipe, norm)
            if key not in self._differences:
                self._check(x, weight, quantizer, norm)
            if key in self._differences:
                why_not, warns = self._differences[key], False  # a failure warns when it is found
            else:
                why_not, warns = self._why_unchecked(recipe), True
            if why_not is None:
                return partial(self._fused, quantizer, recipe), None
            reason = why_not
        self._part.step_aside(reason, warns=warns)
        if recipes.te_quantizes_apart(quantizer, x):
            return partial(self._then_quantized_by_te, quantizer, reason), reason
        return None, reason

    def _fused(self, quantizer: Any, recipe: Recipe, *arguments: Any) -> list[Any]:
        results = self._part.run(recipes.fused_forward, quantizer, recipe, *arguments)
        count(self._report.fused, recipe.scaling)
        return results

    def _then_quantized_by_te(self, quantizer: Any, reason: str, *arguments: Any) -> list[Any]:
        y, mean, rstd = plain.forward(*arguments)
        count(self._report.quantized_by_te, reason)
        return [quantizer.quantize_impl(y), mean, rstd]

    def _check(self, x: Tensor, weight: Tensor, quantizer: Any, norm: Norm) -> None:
        if not self._is_switched_on() or comparison.is_running() or comparison.why_not_now():
            return
        # A checkpoint's first forward asks for no columnwise copy, and its second is in a backward.
        for columnwise in (bool(quantizer.columnwise_usage), True):
            recipe = recipes.recipe_of(quantizer, columnwise)
            assert isinstance(recipe, Recipe)
            if (key := _key(x, weight, recipe, norm)) not in self._differences:
                compare = partial(fp8_check.compare, x, weight, quantizer, columnwise, recipe, norm)
                found = comparison.first_difference(compare)
                self._note(key, found and f"with {recipe.scaling} scaling, {found}")

    def _note(self, key: tuple[Any, ...], difference: str | None) -> None:
        """A failure stays in the report, whatever passes after it."""
        earlier = set(self._differences.values())
        self._differences[key] = difference
        if difference not in earlier and (difference or not self._part.check.startswith("failed")):
            self._part.note_check(difference)

    def _why_unchecked(self, recipe: Recipe) -> str | None:
        """A wrong layout raises no error, so only the switch lets an unchecked recipe through."""
        if not self._is_switched_on():
            self._part.check = f"{NOT_CHECKED}: it is switched off"
            return None
        moment = comparison.why_not_now() or "inside another check"
        return f"{recipe.scaling} scaling is not checked yet, and the call was {moment}"

    def _is_switched_on(self) -> bool:
        return self._part.checks_itself and comparison.is_switched_on()


def _key(x: Tensor, weight: Tensor, recipe: Recipe, norm: Norm) -> tuple[Any, ...]:
    return recipe, norm, x.dim(), x.shape[-1], x.dtype, weight.dtype, x.device
