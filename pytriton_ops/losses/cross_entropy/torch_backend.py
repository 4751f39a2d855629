"""Both forms of the cross entropy in torch operators, by the kernels' own steps."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from pytriton_ops.losses.cross_entropy.exchange import Exchange
from pytriton_ops.losses.cross_entropy.problem import (
    BackwardProblem,
    CrossEntropyProblem,
    ForwardProblem,
    LinearBackwardProblem,
    LinearForwardProblem,
    LinearProblem,
)
from pytriton_ops.runtime.floats import Float
from pytriton_ops.runtime.groups import rank_in
from pytriton_ops.runtime.problem import arithmetic_dtype

Forward = tuple[Tensor, Tensor, Tensor | None]
Slices = Iterable[tuple[slice, Tensor]]  # some of this rank's classes, and their logits


def forward(problem: ForwardProblem, logits: Tensor, labels: Tensor, **numbers: Float) -> Forward:
    classes = slice(0, problem.classes)
    return _losses(problem, [(classes, logits[..., classes])], labels, **numbers)


def linear_forward(
    problem: LinearForwardProblem,
    hidden: Tensor,
    weight: Tensor,
    weight_grad_into: Tensor | None,
    labels: Tensor,
    **numbers: Float,
) -> Forward:
    return _losses(problem, _projected(problem, hidden, weight), labels, **numbers)


def backward(
    problem: BackwardProblem,
    loss_grad: Tensor,
    statistics: Tensor,
    logits: Tensor,
    labels: Tensor,
    **numbers: Float,
) -> tuple[Tensor]:
    classes = slice(0, problem.classes)
    rows = _RowGradients.of(problem, loss_grad, statistics, labels, **numbers)
    if _is_differentiated(loss_grad, logits):
        rows = rows.following([(classes, logits[..., classes])])
    grad = rows.of_logits(classes, logits[..., classes])
    return (torch.nn.functional.pad(grad, (0, problem.width - problem.classes)).contiguous(),)


def linear_backward(
    problem: LinearBackwardProblem,
    loss_grad: Tensor,
    statistics: Tensor,
    hidden: Tensor,
    weight: Tensor,
    weight_grad_into: Tensor | None,
    labels: Tensor,
    **numbers: Float,
) -> tuple[Tensor | None, Tensor | None]:
    rows = _RowGradients.of(problem, loss_grad, statistics, labels, **numbers)
    hidden = hidden.masked_fill(rows.is_zero, 0)  # or its NaN would reach the weight's gradient
    if _is_differentiated(loss_grad, hidden, weight):
        rows = rows.following(_projected(problem, hidden, weight))

    wide = hidden.reshape(problem.rows, hidden.shape[-1]).to(loss_grad.dtype)
    hidden_like, weight_like = problem.results()
    total = loss_grad.new_zeros(wide.shape) if hidden_like else None
    weight_grad = loss_grad.new_zeros(weight.shape, dtype=weight.dtype) if weight_like else None
    for classes, logits in _projected(problem, hidden, weight):
        grad = rows.of_logits(classes, logits).to(wide.dtype)
        grad = grad.reshape(problem.rows, logits.shape[-1])
        if total is not None:
            total = total + grad @ weight[classes].to(wide.dtype)
        if weight_grad is not None:
            weight_grad[classes] = grad.T @ wide
        elif weight_grad_into is not None and problem.wants_weight:
            weight_grad_into[classes] += grad.T @ wide
    return None if total is None else total.to(hidden.dtype).view(hidden.shape), weight_grad


def _is_differentiated(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in tensors)


def _projected(
    problem: LinearProblem, hidden: Tensor, weight: Tensor
) -> Iterator[tuple[slice, Tensor]]:
    return ((classes, hidden @ weight[classes].T) for classes in problem.slices)


def _losses(
    problem: ForwardProblem | LinearForwardProblem,
    slices: Slices,
    labels: Tensor,
    label_smoothing: Float,
    z_coeff: Float,
) -> Forward:
    whole = _merged(torch.stack([_summary(problem, *each, labels) for each in slices]))
    if name := problem.merging.group_name:
        message = torch.nn.functional.pad(whole.detach().flatten(), (0, 1))
        of_ranks = [each[:-1].view(whole.shape) for each in Exchange(problem)(message)]
        of_ranks[rank_in(name)] = whole  # the others' derivatives are theirs to take
        whole = _merged(torch.stack(of_ranks))

    dtype = arithmetic_dtype(problem.dtype)
    largest, exp_sum, logit_sum, label_logit = whole[:4].to(dtype)
    shift, log_sum = _shift_for(largest), exp_sum.log()
    is_ignored = labels == problem.options.ignore_index
    is_class = (labels >= 0) & (labels.long() < problem.options.vocab_size)
    if problem.merging.allow_unknown_labels:
        label_logit, is_class = label_logit.where(is_class, shift), torch.ones_like(is_class)
    losses = (shift - label_logit) + log_sum
    if problem.smooths:
        uniform = (shift - logit_sum / problem.options.vocab_size) + log_sum
        smoothed = (1 - label_smoothing) * losses + label_smoothing * uniform
        if isinstance(label_smoothing, Tensor):  # which may be 0, and meet a logit of -inf
            smoothed = smoothed.where(label_smoothing != 0, losses)
        losses = smoothed
    losses = losses + z_coeff * (shift + log_sum) * (shift + log_sum)

    # A label out of range makes the gradient NaN too, which a loss scaler will see.
    poison = torch.ones_like(losses).where(is_class | is_ignored, torch.nan)
    statistics = torch.stack([shift, exp_sum * poison]).detach().contiguous()
    argmax = whole[4].where(exp_sum > 0, -1).long() if problem.return_argmax else None
    return (losses * poison).masked_fill(is_ignored, 0).contiguous(), statistics, argmax


def _summary(
    problem: ForwardProblem | LinearForwardProblem, classes: slice, logits: Tensor, labels: Tensor
) -> Tensor:
    """The largest logit, the sum of exps, the sum of logits, the label's logit or 0, the argmax."""
    first_class, count = problem.options.vocab_start + classes.start, classes.stop - classes.start
    # float32 holds every index below 2^24.
    dtype = torch.float64 if problem.options.vocab_size > 2**24 else arithmetic_dtype(logits.dtype)
    if count == 0:
        nothing = logits.sum(-1, dtype=dtype)
        return torch.stack([nothing.detach() - torch.inf, nothing, nothing, nothing, nothing])

    argmax = logits.argmax(-1) + first_class if problem.return_argmax else torch.zeros_like(labels)
    x = logits.to(dtype)
    if x.requires_grad:  # the gradient of an ignored row is zero even if it holds NaN
        x = x.detach().where((labels == problem.options.ignore_index)[..., None], x)
    largest = x.detach().amax(-1)
    exp_sum = (x - _shift_for(largest)[..., None]).exp().sum(-1)
    column = labels.long() - first_class
    label_logit = x.gather(-1, column.clamp(0, count - 1)[..., None])[..., 0]
    label_logit = label_logit.where((column >= 0) & (column < count), 0)
    logit_sum = x.sum(-1) if problem.smooths else torch.zeros_like(largest)
    return torch.stack([largest, exp_sum, logit_sum, label_logit, argmax.to(dtype)])


def _merged(summaries: Tensor) -> Tensor:
    largest, exp_sum, logit_sum, label_logit, argmax = summaries.unbind(1)
    of_all = largest.detach().amax(0)
    exp_sum = exp_sum * (largest.detach() - _shift_for(of_all)).exp()
    argmax = argmax.detach().where(largest == of_all, torch.inf).amin(0)
    return torch.stack([of_all, exp_sum.sum(0), logit_sum.sum(0), label_logit.sum(0), argmax])


def _shift_for(largest: Tensor) -> Tensor:
    """It is never -inf, so that -inf logits give 0 and not NaN."""
    return largest.detach().clamp(min=torch.finfo(largest.dtype).min)


class _RowGradients(NamedTuple):
    """Each tensor has a last dimension of one, to go with a slice of logits."""

    problem: CrossEntropyProblem
    loss_grad: Tensor
    shift: Tensor
    exp_sum: Tensor
    labels: Tensor
    is_zero: Tensor
    smoothing: Float
    z_coeff: Float

    @classmethod
    def of(
        cls,
        problem: CrossEntropyProblem,
        loss_grad: Tensor,
        statistics: Tensor,
        labels: Tensor,
        label_smoothing: Float,
        z_coeff: Float,
    ) -> "_RowGradients":
        loss_grad, labels = loss_grad[..., None], labels[..., None]
        shift, exp_sum = statistics.detach()[..., None]
        # A sound row is left in even if its incoming gradient is 0, for a derivative by that.
        is_zero = (labels == problem.options.ignore_index) | (loss_grad == 0) & ~(exp_sum > 0)
        shift, exp_sum = shift.masked_fill(is_zero, 0), exp_sum.masked_fill(is_zero, 1)
        return cls(problem, loss_grad, shift, exp_sum, labels, is_zero, label_smoothing, z_coeff)

    def following(self, slices: Slices) -> "_RowGradients":
        """Connects the saved sum to the logits, as a second derivative needs."""
        if self.problem.classes < self.problem.options.vocab_size:
            raise NotImplementedError(
                "the cross entropy has no second derivative with a group; expected group=None"
            )
        again = torch.cat([self._exp(logits).sum(-1, keepdim=True) for _, logits in slices], -1)
        return self._replace(exp_sum=self.exp_sum + (again - again.detach()).sum(-1, keepdim=True))

    def of_logits(self, classes: slice, logits: Tensor) -> Tensor:
        options = self.problem.options
        own = torch.arange(classes.start, classes.stop, device=logits.device)
        is_label = own + options.vocab_start == self.labels
        scale = (1 + 2 * self.z_coeff * (self.shift + self.exp_sum.log())) / self.exp_sum
        grad = self._exp(logits) * scale - self.smoothing / options.vocab_size
        grad = self.loss_grad * (grad - (1 - self.smoothing)).where(is_label, grad)
        return grad.masked_fill(self.is_zero, 0).to(logits.dtype)

    def _exp(self, logits: Tensor) -> Tensor:
        return (logits.masked_fill(self.is_zero, 0).to(self.shift.dtype) - self.shift).exp()
