"""Both forms of the cross entropy in torch operators, by the kernels' own steps."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from pytriton_ops.losses.cross_entropy.exchange import Exchange
from pytriton_ops.losses.cross_entropy.linear_problem import (
    LinearBackwardProblem,
    LinearForwardProblem,
    LinearProblem,
)
from pytriton_ops.losses.cross_entropy.problem import (
    BackwardProblem,
    CrossEntropyProblem,
    ForwardProblem,
)
from pytriton_ops.runtime.floats import Float
from pytriton_ops.runtime.groups import rank_in
from pytriton_ops.runtime.problem import arithmetic_dtype

Results = tuple[Tensor | None, ...]
Slices = Iterable[tuple[slice, Tensor]]  # some of this rank's classes, and their logits


class _Formula(NamedTuple):
    """The problem with its numbers. z is a logit x as the loss sees it."""

    problem: CrossEntropyProblem
    label_smoothing: Float
    z_coeff: Float
    logit_scale: Float
    softcap: Float

    def z_of(self, x: Tensor) -> Tensor:
        z = self._scaled(x)
        return z if self.problem.softcap.is_zero else (z / self.softcap).tanh() * self.softcap

    def to_gradient_of(self, x: Tensor, z_grad: Tensor) -> Tensor:
        if not self.problem.softcap.is_zero:  # 1 - tanh² would cancel
            twice = 2 * self._scaled(x) / self.softcap
            z_grad = z_grad * (4 * twice.sigmoid() * (-twice).sigmoid())
        return self._scaled(z_grad)

    def shift_for(self, largest: Tensor) -> Tensor:
        """It is never -inf, so that -inf logits give 0 and not NaN."""
        return self.z_of(largest.detach()).clamp(min=torch.finfo(largest.dtype).min)

    def _scaled(self, values: Tensor) -> Tensor:
        return values if self.problem.logit_scale.is_zero else values * self.logit_scale


def forward(problem: ForwardProblem, logits: Tensor, labels: Tensor, **numbers: Float) -> Results:
    classes = slice(0, problem.classes)
    formula = _Formula(problem, **numbers)
    return _losses(problem, formula, [(classes, logits[..., classes])], labels)


def linear_forward(
    problem: LinearForwardProblem,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_grad_into: Tensor | None,
    labels: Tensor,
    **numbers: Float,
) -> Results:
    spec = problem.results()[-1]
    kept = None if spec is None else hidden.new_zeros(spec.shape, dtype=spec.dtype)

    def slices() -> Iterator[tuple[slice, Tensor]]:
        for classes in problem.slices:
            logits = _project(problem, classes, hidden, weight, bias)
            if kept is not None:
                room = kept[:, classes]
                room.copy_(_as_matrix(problem, logits.detach())[:, : room.shape[1]])
            yield classes, logits

    return *_losses(problem, _Formula(problem, **numbers), slices(), labels), kept


def backward(
    problem: BackwardProblem,
    loss_grad: Tensor,
    entropy_grad: Tensor | None,
    statistics: Tensor,
    logits: Tensor,
    labels: Tensor,
    **numbers: Float,
) -> Results:
    classes, formula = slice(0, problem.classes), _Formula(problem, **numbers)
    rows = _RowGradients.of(formula, loss_grad, entropy_grad, statistics, labels)
    if _is_differentiated(loss_grad, entropy_grad, logits):
        rows = rows.following([(classes, logits[..., classes])])
    grad = rows.of_logits(classes, logits[..., classes]).to(logits.dtype)
    return (F.pad(grad, (0, problem.width - problem.classes)).contiguous(),)


def linear_backward(
    problem: LinearBackwardProblem,
    loss_grad: Tensor,
    entropy_grad: Tensor | None,
    statistics: Tensor,
    kept: Tensor | None,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    weight_grad_into: Tensor | None,
    labels: Tensor,
    **numbers: Float,
) -> Results:
    formula = _Formula(problem, **numbers)
    rows = _RowGradients.of(formula, loss_grad, entropy_grad, statistics, labels)
    hidden = hidden.masked_fill(rows.is_zero, 0)  # or its NaN would reach the weight's gradient
    is_differentiated = _is_differentiated(loss_grad, entropy_grad, hidden, weight, bias)

    def slices() -> Iterator[tuple[slice, Tensor]]:
        count = 0 if is_differentiated or problem.kept_is_spent else problem.kept_classes
        for classes in problem.slices_of(0, count):
            assert kept is not None
            yield classes, kept[:, classes].reshape(*labels.shape, classes.stop - classes.start)
        for classes in problem.slices_of(count, problem.classes):
            yield classes, _project(problem, classes, hidden, weight, bias)

    if is_differentiated:
        rows = rows.following(slices())
    wide = _as_matrix(problem, hidden).to(loss_grad.dtype)
    hidden_spec, *of_classes = problem.results()
    total = loss_grad.new_zeros(wide.shape) if hidden_spec else None
    bias_grad, weight_grad = (
        None if spec is None else loss_grad.new_zeros(spec.shape, dtype=spec.dtype)
        for spec in of_classes
    )
    for classes, logits in slices():
        grad = _as_matrix(problem, rows.of_logits(classes, logits)).to(hidden.dtype).to(wide.dtype)
        if total is not None:
            total = total + grad @ weight[classes].to(hidden.dtype).to(wide.dtype)
        if bias_grad is not None:
            bias_grad[classes] = grad.sum(0)
        if weight_grad is not None:
            weight_grad[classes] = grad.T @ wide
        elif weight_grad_into is not None and problem.wants_weight:
            weight_grad_into[classes] += grad.T @ wide
    hidden_grad = None if total is None else total.to(hidden.dtype).view(hidden.shape)
    return hidden_grad, bias_grad, weight_grad


def _is_differentiated(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def _as_matrix(problem: LinearProblem, by_token: Tensor) -> Tensor:
    return by_token.reshape(problem.rows, by_token.shape[-1])


def _project(
    problem: LinearProblem, classes: slice, hidden: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    rows, dtype = weight[classes].to(hidden.dtype), problem.dtype
    if bias is None:
        return hidden.to(dtype) @ rows.to(dtype).T
    logits = bias[classes].to(dtype).addmm(_as_matrix(problem, hidden).to(dtype), rows.to(dtype).T)
    return logits.view(*hidden.shape[:-1], len(rows))


def _losses(
    problem: ForwardProblem | LinearForwardProblem,
    formula: _Formula,
    slices: Slices,
    labels: Tensor,
) -> Results:
    summaries = [_summary(problem, formula, *each, labels) for each in slices]
    whole = _merged(formula, torch.stack(summaries))
    if name := problem.merging.group_name:
        message = F.pad(whole.detach().flatten(), (0, 1))
        of_ranks = [each[:-1].view(whole.shape) for each in Exchange(problem)(message)]
        of_ranks[rank_in(name)] = whole  # the others' derivatives are theirs to take
        whole = _merged(formula, torch.stack(of_ranks))

    dtype, smoothing = arithmetic_dtype(problem.dtype), formula.label_smoothing
    exp_sum, logit_sum, label_z = whole[1:4].to(dtype)
    shift, log_sum = formula.shift_for(whole[0].to(dtype)), exp_sum.log()
    is_ignored = labels == problem.options.ignore_index
    is_class = (labels >= 0) & (labels.long() < problem.options.vocab_size)
    if problem.merging.allow_unknown_labels:
        label_z, is_class = label_z.where(is_class, shift), torch.ones_like(is_class)
    losses = (shift - label_z) + log_sum
    if problem.smooths:
        uniform = (shift - logit_sum / problem.options.vocab_size) + log_sum
        smoothed = (1 - smoothing) * losses + smoothing * uniform
        if isinstance(smoothing, Tensor):  # which may be 0, and meet a logit of -inf
            smoothed = smoothed.where(smoothing != 0, losses)
        losses = smoothed
    losses = losses + formula.z_coeff * (shift + log_sum) * (shift + log_sum)

    # A label out of range makes the gradient NaN too, which a loss scaler will see.
    poison = torch.ones_like(losses).where(is_class | is_ignored, torch.nan)
    losses = (losses * poison).masked_fill(is_ignored, 0).contiguous()
    statistics, argmax, entropy = [shift, exp_sum * poison], None, None
    if problem.return_argmax:
        argmax = whole[4].where((exp_sum > 0) & (whole[0] > -torch.inf), -1).long()
    if problem.options.return_entropy:
        statistics.append(whole[5].to(dtype) / exp_sum)
        entropy = (log_sum - statistics[-1]).masked_fill(is_ignored, 0).contiguous()
    return losses, torch.stack(statistics).detach().contiguous(), argmax, entropy


def _summary(
    problem: ForwardProblem | LinearForwardProblem,
    formula: _Formula,
    classes: slice,
    logits: Tensor,
    labels: Tensor,
) -> Tensor:
    """The largest x, the sum of exps, the sum of z, the label's z or 0, and the argmax.

    For the entropy, the sum of each exp times its distance from the shift follows.
    """
    first_class, count = problem.options.vocab_start + classes.start, classes.stop - classes.start
    # float32 holds every index below 2^24.
    dtype = torch.float64 if problem.options.vocab_size > 2**24 else arithmetic_dtype(logits.dtype)
    if count == 0:
        nothing = logits.sum(-1, dtype=dtype)
        others = [nothing] * (4 + problem.options.return_entropy)
        return torch.stack([nothing.detach() - torch.inf, *others])

    argmax = logits.argmax(-1) + first_class if problem.return_argmax else torch.zeros_like(labels)
    x = logits.to(dtype)
    if x.requires_grad:  # the gradient of an ignored row is zero even if it holds NaN
        x = x.detach().where((labels == problem.options.ignore_index)[..., None], x)
    largest, z = x.detach().amax(-1), formula.z_of(x)
    distances = z - formula.shift_for(largest)[..., None]
    exps = distances.exp()
    column = labels.long() - first_class
    label_z = z.gather(-1, column.clamp(0, count - 1)[..., None])[..., 0]
    label_z = label_z.where((column >= 0) & (column < count), 0)
    logit_sum = z.sum(-1) if problem.smooths else torch.zeros_like(largest)
    fields = [largest, exps.sum(-1), logit_sum, label_z, argmax.to(dtype)]
    if problem.options.return_entropy:
        fields.append((exps * _floored(distances)).sum(-1))
    return torch.stack(fields)


def _merged(formula: _Formula, summaries: Tensor) -> Tensor:
    largest, exp_sum, logit_sum, label_z, argmax, *for_entropy = summaries.unbind(1)
    of_all = largest.detach().amax(0)
    step = formula.z_of(largest.detach()) - formula.shift_for(of_all)
    argmax = argmax.detach().where(largest == of_all, torch.inf).amin(0)
    fields = [of_all, (exp_sum * step.exp()).sum(0), logit_sum.sum(0), label_z.sum(0), argmax]
    fields += [((each + exp_sum * _floored(step)) * step.exp()).sum(0) for each in for_entropy]
    return torch.stack(fields)


def _floored(distances: Tensor) -> Tensor:
    """Their exp is 0 long before the floor, even in float64, and 0 * -inf is NaN."""
    return distances.clamp(min=-1000)


class _RowGradients(NamedTuple):
    """Each tensor has a last dimension of one, to go with a slice of logits."""

    formula: _Formula
    loss_grad: Tensor
    entropy_grad: Tensor | None
    labels: Tensor
    is_zero: Tensor
    shift: Tensor
    exp_sum: Tensor
    mean_distance: Tensor  # of use only with `entropy_grad`

    @classmethod
    def of(
        cls,
        formula: _Formula,
        loss_grad: Tensor,
        entropy_grad: Tensor | None,
        statistics: Tensor,
        labels: Tensor,
    ) -> "_RowGradients":
        loss_grad, labels = loss_grad[..., None], labels[..., None]
        columns = statistics.detach()[..., None]
        shift, exp_sum, mean_distance = columns[0], columns[1], columns[-1]
        is_unused = loss_grad == 0
        if entropy_grad is not None:
            entropy_grad = entropy_grad[..., None]
            is_unused = is_unused & (entropy_grad == 0)
        # A sound row is left in even if its incoming gradients are 0, for a derivative by those.
        is_zero = (labels == formula.problem.options.ignore_index) | is_unused & ~(exp_sum > 0)
        shift, mean_distance = shift.masked_fill(is_zero, 0), mean_distance.masked_fill(is_zero, 0)
        exp_sum = exp_sum.masked_fill(is_zero, 1)
        return cls(formula, loss_grad, entropy_grad, labels, is_zero, shift, exp_sum, mean_distance)

    def following(self, slices: Slices) -> "_RowGradients":
        """Connects the saved statistics to the logits, as a second derivative needs."""
        problem = self.formula.problem
        if problem.classes < problem.options.vocab_size:
            raise NotImplementedError(
                "the cross entropy has no second derivative with a group; expected group=None"
            )
        exp_sum = distance_sum = torch.zeros_like(self.exp_sum)
        for _, logits in slices:
            distances = self.formula.z_of(self._widened(logits)) - self.shift
            exp_sum = exp_sum + distances.exp().sum(-1, keepdim=True)
            if self.entropy_grad is not None:
                weighed = distances.exp() * _floored(distances)
                distance_sum = distance_sum + weighed.sum(-1, keepdim=True)
        exp_sum = self.exp_sum + (exp_sum - exp_sum.detach())
        mean = distance_sum / exp_sum
        return self._replace(
            exp_sum=exp_sum, mean_distance=self.mean_distance + (mean - mean.detach())
        )

    def of_logits(self, classes: slice, logits: Tensor) -> Tensor:
        formula, x = self.formula, self._widened(logits)
        options, smoothing = formula.problem.options, formula.label_smoothing
        own = torch.arange(classes.start, classes.stop, device=logits.device)
        is_label = own + options.vocab_start == self.labels
        distances = formula.z_of(x) - self.shift
        exps = distances.exp()
        scale = (1 + 2 * formula.z_coeff * (self.shift + self.exp_sum.log())) / self.exp_sum
        grad = exps * scale - smoothing / options.vocab_size
        grad = self.loss_grad * (grad - (1 - smoothing)).where(is_label, grad)
        if self.entropy_grad is not None:
            surprise = self.mean_distance - _floored(distances)
            grad = grad + self.entropy_grad / self.exp_sum * exps * surprise
        return formula.to_gradient_of(x, grad).masked_fill(self.is_zero, 0)

    def _widened(self, logits: Tensor) -> Tensor:
        return logits.masked_fill(self.is_zero, 0).to(self.shift.dtype)
