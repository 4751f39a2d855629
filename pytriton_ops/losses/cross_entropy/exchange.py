"""The forward's one collective, which also proves that the ranks' slices make up the vocabulary.

A rank's message is its summaries, and then a mark: hash(its end) - hash(its start). The marks sum
to hash(vocab_size) - hash(0) only if the slices lie end to end, in any order of ranks.
"""

from hashlib import blake2b

import torch
from torch import Tensor

from pytriton_ops.losses.cross_entropy.linear_problem import LinearForwardProblem
from pytriton_ops.losses.cross_entropy.problem import ForwardProblem
from pytriton_ops.runtime import groups, torch_private

_seen_to_fit: set[tuple[str, int, int]] = set()


class Exchange:
    def __init__(self, problem: ForwardProblem | LinearForwardProblem) -> None:
        assert problem.merging.group_name is not None
        self._group_name = problem.merging.group_name
        start, size = problem.options.vocab_start, problem.options.vocab_size
        self._of_size = _hash(size, -1)  # in every mark, so that the ranks must agree on the size
        self._mark = _hash(size, start + problem.classes) - _hash(size, start) + self._of_size
        self._of_whole = _hash(size, size) - _hash(size, 0)
        self._complaint = (  # a device-side assert takes 255 characters
            f"the ranks' slices overlap or leave a gap: this one has {problem.width} columns from "
            f"{start}, of {size}; expected equal widths, or on every rank its own vocab_start and "
            "the same vocab_size"
        )

    def __call__(self, message: Tensor) -> Tensor:
        """Fills the last element of this flat tensor, and gives every rank's as a row.

        They travel as integers, since a summary may hold the bits of a NaN, which NCCL can be told
        to refuse.
        """
        bits = message.view(torch.int32)
        bits[-1].fill_(self._mark)
        gathered = groups.all_gather(bits[None], self._group_name)
        ranks = len(gathered)
        fits = gathered[:, -1].sum() == self._of_whole + ranks * self._of_size

        # Only a slice's first use waits for the answer. After that, another rank's may yet change.
        key = self._group_name, ranks, self._mark
        if fits.is_cuda and (key in _seen_to_fit or torch.cuda.is_current_stream_capturing()):
            torch_private.assert_on_device(fits, self._complaint)
        elif fits.item():
            _seen_to_fit.add(key)
        elif not groups.is_fake(self._group_name):
            raise RuntimeError(self._complaint)
        return gathered.view(message.dtype)


def _hash(vocab_size: int, position: int) -> int:
    """Of 30 bits, so that a mark fits an int32."""
    digest = blake2b(f"{vocab_size} {position}".encode(), digest_size=4).digest()
    return int.from_bytes(digest, "little") >> 2
