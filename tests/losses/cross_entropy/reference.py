"""torch's own cross entropy in float64, with an error bound for each element."""

from typing import NamedTuple

import torch
import torch.nn.functional as F

from pytriton_ops import cross_entropy, linear_cross_entropy
from tests.support.accuracy import Exact, assert_accurate, wide

OPTIONS = {"label_smoothing": 0.1, "z_coeff": 0.01}


def draw(*shape, dtype=torch.float32, scale=1.0, seed=0, device="cuda"):
    generator = torch.Generator().manual_seed(seed)
    return (scale * torch.randn(shape, generator=generator)).to(dtype).to(device)


def draw_labels(words, *shape, seed=0, device="cuda"):
    """The second token is ignored, and the first and third have the first and last words."""
    labels = torch.randint(words, shape, generator=torch.Generator().manual_seed(seed))
    first = labels.view(-1)[:3]
    first.copy_(torch.tensor([0, -100, words - 1])[: len(first)])
    return labels.to(device)


def inputs(*shape, dtype=torch.float32, seed=0, device="cuda"):
    """Logits, labels and the incoming gradient."""
    made = {"seed": seed, "device": device}
    logits = draw(*shape, dtype=dtype, scale=3, **made)
    return logits, draw_labels(shape[-1], *shape[:-1], **made), draw(*shape[:-1], **made)


def linear_inputs(rows, features, words, dtype=torch.float32, seed=0):
    """The hidden state and the weight are small multiples of 1/4, so bf16 holds every logit."""
    hidden = draw(*rows, features, seed=seed).round().clamp(-2, 2).to(dtype)
    weight = (draw(words, features, scale=2, seed=seed + 1).round().clamp(-4, 4) / 4).to(dtype)
    assert features <= 32
    return hidden, weight, draw_labels(words, *rows, seed=seed), draw(*rows, seed=seed + 2)


def step(logits, labels, loss_grad, function=cross_entropy, **options):
    """The results, and then the gradient."""
    logits = logits.detach().requires_grad_()
    results = function(logits, labels, **options)
    results = results if isinstance(results, tuple) else (results,)
    return *results, *torch.autograd.grad(results[0], logits, loss_grad)


def linear_step(hidden, weight, labels, loss_grad, function=linear_cross_entropy, **options):
    leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    results = function(*leaves, labels, **options)
    results = results if isinstance(results, tuple) else (results,)
    return *results, *torch.autograd.grad(results[0], leaves, loss_grad)


def definition(logits, labels, label_smoothing=0.0, z_coeff=0.0, ignore_index=-100):
    losses = F.cross_entropy(
        logits.reshape(-1, logits.shape[-1]),
        labels.flatten().long(),
        reduction="none",
        label_smoothing=label_smoothing,
        ignore_index=ignore_index,
    )
    z = z_coeff * logits.logsumexp(-1).square() * (labels != ignore_index)
    return losses.view(labels.shape) + z


class Expected(NamedTuple):
    losses: Exact
    grad: Exact


def expected(logits, labels, loss_grad, label_smoothing=0.0, z_coeff=0.0, ignore_index=-100):
    x, labels, g = wide(logits), labels.cpu().long(), wide(loss_grad)
    options = {"label_smoothing": label_smoothing, "z_coeff": z_coeff, "ignore_index": ignore_index}
    losses, grad = step(x, labels, g, definition, **options)
    counts, logsumexp = labels != ignore_index, x.logsumexp(-1, keepdim=True)
    loss_terms = 1 + losses.abs() + label_smoothing * x.nan_to_num(neginf=0).abs().mean(-1)
    # An exponent's rounding shows in the softmax in proportion to its size.
    softmax = x.softmax(-1) * (1 + (logsumexp - x).clamp(max=1000) / 4)
    terms = softmax * (1 + 2 * z_coeff * logsumexp.abs()) + label_smoothing / x.shape[-1]
    terms += F.one_hot(labels * counts, x.shape[-1])
    terms = (terms + 2.0**-100) * (g * counts).abs()[..., None]  # exp flushes what underflows
    return Expected(Exact(losses.detach(), loss_terms.detach() * counts), Exact(grad, terms))


def assert_right(found, logits, labels, loss_grad, **options):
    true = expected(logits, labels, loss_grad, **options)
    assert (found[0].dtype, found[-1].dtype) == (torch.float32, logits.dtype)
    assert_accurate(found[0], true.losses, "the losses")
    assert_accurate(found[-1], true.grad, "the gradient")
    if len(found) == 3:
        assert torch.equal(found[1].cpu(), wide(logits).argmax(-1))


def linear_expected(hidden, weight, labels, loss_grad, **options):
    """The losses, and both gradients. That of the logits is rounded once, before the products."""
    dtype, hidden, weight = hidden.dtype, wide(hidden), wide(weight)
    losses, grad = expected(hidden @ weight.T, labels, loss_grad, **options)
    terms = grad.value.abs() + grad.bound(dtype) / 2.0**-20
    rows = hidden.reshape(-1, hidden.shape[-1])
    by_word = [each.reshape(len(rows), -1).T for each in (grad.value, terms)]
    return (
        losses,
        Exact(grad.value @ weight, terms @ weight.abs()),
        Exact(by_word[0] @ rows, by_word[1] @ rows.abs()),
    )


def assert_linear_right(found, *arguments, **options):
    names = "the losses", "the hidden state's gradient", "the weight's gradient"
    true = linear_expected(*arguments, **options)
    for result, exact, name in zip((found[0], *found[-2:]), true, names, strict=True):
        assert_accurate(result, exact, name)
    if len(found) == 4:
        assert torch.equal(found[1].cpu(), (wide(arguments[0]) @ wide(arguments[1]).T).argmax(-1))
