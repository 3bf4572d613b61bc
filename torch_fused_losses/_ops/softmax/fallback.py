"""The softmax and its gradient, a chunk of rows at a time."""

import torch
from torch import Tensor

from ..common.dtypes import statistics_dtype
from ..common.slices import row_slices
from .spec import Softmax


def _outside(request: Softmax, keys_last: Tensor, index: tuple[slice, ...]) -> Tensor:
    """Which keys the queries of a chunk may not see."""
    queries, keys = (torch.arange(size, device=keys_last.device) for size in keys_last.shape[-2:])
    queries = queries[index[-1], None]
    before = False if request.lowest is None else keys < queries + request.lowest
    after = False if request.highest is None else keys > queries + request.highest
    return before | after  # type: ignore[return-value]


def forward(input: Tensor, request: Softmax, out: Tensor) -> None:
    scores, results = input.movedim(request.dim, -1), out.movedim(request.dim, -1)
    extras = [t.expand(input.shape).movedim(request.dim, -1) for t in (request.bias, request.mask) if t is not None]
    for index in row_slices(scores.shape) if input.numel() else ():
        z = scores[index].to(statistics_dtype(input)) * request.scale
        for extra in extras:
            if extra.dtype == torch.bool:
                z.masked_fill_(~extra[index], -torch.inf)
            else:
                z += extra[index]
        if request.is_banded:
            z.masked_fill_(_outside(request, scores, index), -torch.inf)
        result = z.log_softmax(-1) if request.log else z.softmax(-1)
        if request.excludes_keys:
            result.masked_fill_(z.amax(-1, keepdim=True) == -torch.inf, 0)
        results[index] = result


def backward(grad_output: Tensor, result: Tensor, request: Softmax, out: Tensor, unscaled: Tensor | None) -> None:
    grad_output, result, out = (tensor.movedim(request.dim, -1) for tensor in (grad_output, result, out))
    for index in row_slices(result.shape):
        g, y = (tensor[index].to(statistics_dtype(result)) for tensor in (grad_output, result))
        if request.is_banded:
            g = g.masked_fill(_outside(request, result, index), 0)
        gradient = g - y.exp() * g.sum(-1, keepdim=True) if request.log else y * (g - (g * y).sum(-1, keepdim=True))
        if unscaled is not None:
            unscaled.movedim(request.dim, -1)[index] = gradient
        out[index] = gradient.mul_(request.scale)
