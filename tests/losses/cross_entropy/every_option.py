"""Steps with a scale, a cap, the entropy and a bias, and their true results in float64."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from pytriton_ops import cross_entropy, linear_cross_entropy
from tests.losses.cross_entropy.reference import OPTIONS, definition, draw, linear_inputs
from tests.support.accuracy import FP32_NOISE, Exact, assert_accurate, wide

FORMULA = {**OPTIONS, "logit_scale": 1.5, "softcap": 8.0}


def step(logits, labels, grads, function=cross_entropy, **options):
    """The losses, the entropy and the gradient. `grads` are those of the first two."""
    logits = logits.detach().requires_grad_()
    results = function(logits, labels, return_entropy=True, **options)
    return *results, *torch.autograd.grad(results, logits, grads)


def transformed(x, logit_scale=1.0, softcap=None):
    return x * logit_scale if softcap is None else softcap * (x * logit_scale / softcap).tanh()


def expected(logits, labels, grads, logit_scale=1.0, softcap=None, **options):
    """Of what `step` gives. Autograd takes the derivative."""
    x, labels, (g, h) = wide(logits).requires_grad_(), labels.cpu(), map(wide, grads)
    z, counts = transformed(x, logit_scale, softcap), labels != -100
    log_p = z.log_softmax(-1).clamp(min=-1e4)
    losses, entropy = definition(z, labels, **options), -(log_p.exp() * log_p).sum(-1) * counts
    (slope,) = torch.autograd.grad(z.sum(), x, retain_graph=True)
    (grad,) = torch.autograd.grad((losses, entropy), x, (g, h))

    losses, entropy, z, log_p = (each.detach() for each in (losses, entropy, z, log_p))
    # A rounding of z, and one of its distance from the largest, shows in p in proportion to it.
    size = z.nan_to_num(neginf=0).abs().amax(-1)
    p = log_p.exp() * (1 + (size[..., None] - log_p.clamp(min=-1000)) / 4)
    smoothing, z_coeff = options.get("label_smoothing", 0), options.get("z_coeff", 0)
    of_loss = p * (1 + 2 * z_coeff * z.logsumexp(-1, keepdim=True).abs()) + smoothing / x.shape[-1]
    of_loss += F.one_hot(labels * counts, x.shape[-1])
    of_entropy = p * (1 - log_p + entropy[..., None])
    terms = g.abs()[..., None] * of_loss + h.abs()[..., None] * of_entropy
    if softcap is not None:  # so does one of tanh's argument in its slope
        terms *= 1 + (x.detach() * logit_scale / softcap).abs().clamp(max=1000) / 4
    terms = (terms * slope + 2.0**-100) * counts[..., None]  # exp flushes what underflows
    return (
        Exact(losses, (1 + losses.abs() + size / 2) * counts),
        Exact(entropy, (1 + entropy) * (1 + size / 8) * counts),
        Exact(grad, terms),
    )


class Layer(NamedTuple):
    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor
    labels: torch.Tensor
    grads: list

    @classmethod
    def draw(cls, rows, classes, dtype=torch.float32):
        """bf16 holds each logit, with its bias."""
        hidden, weight, labels, loss_grad = linear_inputs((rows,), 8, classes, dtype)
        bias = (draw(classes, scale=4, seed=5).round().clamp(-8, 8) / 4).to(dtype)
        return cls(hidden, weight, bias, labels, [loss_grad, draw(rows, seed=6)])

    def step(self, function=linear_cross_entropy, **options):
        """The losses, the entropy, and the gradients of the first three fields."""
        hidden, weight, bias = leaves = [each.detach().requires_grad_() for each in self[:3]]
        results = function(hidden, weight, self.labels, bias=bias, return_entropy=True, **options)
        return *results, *torch.autograd.grad(results, leaves, self.grads)

    def assert_right(self, found, roundings=1, **formula):
        """The logits' gradient is rounded once, before the products."""
        hidden, weight, bias = map(wide, self[:3])
        *true, grad = expected(F.linear(hidden, weight, bias), self.labels, self.grads, **formula)
        terms = grad.value.abs() + roundings * grad.bound(self.hidden.dtype) / FP32_NOISE
        true += [
            Exact(grad.value @ weight, terms @ weight.abs()),
            Exact(grad.value.T @ hidden, terms.T @ hidden.abs()),
            Exact(grad.value.sum(0), terms.sum(0)),
        ]
        names = "the losses", "the entropy", "the gradient of hidden", "of weight", "of bias"
        for result, exact, name in zip(found, true, names, strict=True):
            assert_accurate(result, exact, name)
