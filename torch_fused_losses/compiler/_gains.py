"""Whether a rewrite would save time or memory. docs/performance/ has the measurements behind these limits."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._chains.findings import Obstacle
from .._chains.operations import SLICES
from .._ops.common.loss import Loss
from .._ops.common.transform import LogitTransform
from .._ops.fp8.choice import why_no_gain
from .._ops.linear.schedule import choose_schedule
from .._ops.linear.spec import Head
from .._runtime.placement import why_no_kernels
from .._runtime.torch_internals import known_number
from ._chain import Chain
from ._matmuls import Matmul
from ._nodes import describe, operation, value
from ._steps import Scale, Tanh

# A graph for any token count is judged at this many, or more if it was traced with more. Judging the traced count
# alone would let one short batch decide, and a guard would compile the whole model again.
_DYNAMIC_TOKENS = 8192
_FEWEST_CLASSES = 2048
_FEWEST_CLASSES_OF_A_MATMUL = 8192
_SHORTEST_SOFTMAX = {2: 2048, 4: 32768}  # by the result's bytes
# Without and with CUDA graphs. Without, the gain must cover our ops' time on the host.
_FEWEST_LOGITS = (2**27, 2**24)
_FEWEST_SCORES = (2**28, 2**24)
_FEWEST_MULTIPLICATIONS = (2**38, 2**34)
# The elements of a toy loss on the CPU, which needs a few MiB either way. It is rewritten so that the backends can be
# tried without a GPU.
_TOY_ELEMENTS = 2**20


class Request(NamedTuple):
    """What the loss asks of the op, as far as its cost depends on it."""

    target: Tensor
    reduction: str
    label_smoothing: float = 0.0
    several_ids: bool = False
    has_divergence: bool = False
    gradient_sets: int = 1  # a divergence shares no backward with another use
    teacher_itemsize: int = 0  # if the teacher's logits count as saved too


def _size(size: Any) -> int:
    return known_number(size) or 0


def _judged(tokens: Any) -> int:
    return tokens if isinstance(tokens, int) else max(_size(tokens), _DYNAMIC_TOKENS)


def _tokens(chain: Chain) -> int:
    return _judged(value(chain.logits).numel() // chain.classes)


def _no_gain(reason: str, remedy: str = "Nothing needs to change") -> Obstacle:
    return Obstacle(reason, remedy, costly=False)


def against_device(tensor: Tensor) -> Obstacle | None:
    if why := why_no_kernels(tensor.device):
        reason = f"our kernels do not run on this device ({tensor.device})"
        remedy = "Use an NVIDIA GPU from Ampere on, with Triton"
        return _no_gain(f"{reason}, since {why}" if tensor.is_cuda else reason, remedy)
    return _no_gain("float64 has no kernels", "Use a narrower dtype") if tensor.dtype == torch.float64 else None


def against_bag(table: Tensor) -> Obstacle | None:
    return _no_gain("PyTorch's own is faster and smaller on the CPU") if table.is_cpu else against_device(table)


def only_the_matmul_would_gain(chain: Chain, workspace_bytes: int) -> bool:
    """On the CPU nothing else saves memory, so a user with large logits needs to hear what stands in its way."""
    logits = value(chain.source)
    return logits.is_cpu and _tokens(chain) * _size(chain.classes) * logits.itemsize > workspace_bytes


def against_logits(chain: Chain, cuda_graphs: bool) -> Obstacle | None:
    logits, tokens, classes = value(chain.source), _tokens(chain), _size(chain.classes)
    if logits.is_cpu:
        reason = "on the CPU, our gain is in fusing an output layer whose logits exceed our workspace"
        return None if tokens * classes <= _TOY_ELEMENTS else _no_gain(reason)
    if obstacle := against_device(logits):
        return obstacle
    if classes < _FEWEST_CLASSES or tokens * classes < _FEWEST_LOGITS[cuda_graphs]:
        return _no_gain(f"Inductor's own code is as fast on {tokens} x {classes} logits")
    if _size(logits.stride(chain.source_dim)) != 1:
        return _no_gain("the classes of a token are not adjacent in memory", "Store the logits with the classes last")
    for node in (*chain.nodes, chain.source):
        for _, user in chain.other_uses(node):
            if getattr(value(user), "requires_grad", False) and operation(user) not in SLICES:
                return Obstacle(
                    f"{describe(user)} also sends the logits a gradient, and Inductor shares its passes with the loss",
                    "For a z-loss, call `linear_cross_entropy` with `z_loss`",
                )
    return None


def against_softmax(scores: Tensor, result: Tensor, dim: int, cuda_graphs: bool) -> Obstacle | None:
    if obstacle := against_device(scores) or against_device(result):
        return obstacle
    if scores.dim() == 0 or dim % scores.dim() != scores.dim() - 1 or _size(scores.stride(-1)) != 1:
        return _no_gain("the elements of a row are not adjacent in memory")
    if not result.requires_grad:
        return _no_gain("our gain is measured for forward and backward together", "Call `softmax` yourself")
    rows, length = _judged(math.prod(scores.shape[:-1])), _size(scores.shape[-1])
    if length < _SHORTEST_SOFTMAX[result.itemsize] or rows * length < _FEWEST_SCORES[cuda_graphs]:
        return _no_gain(f"Inductor's own code is as fast on {rows} x {length} scores")
    return None


def against_matmul(
    chain: Chain, request: Request, cuda_graphs: bool, recomputed: bool, workspace_bytes: int, precision: str
) -> Obstacle | None:
    """`recomputed` says that backward may run the loss again, as under activation checkpointing."""
    assert chain.matmul is not None
    logits, matmul = value(chain.source), chain.matmul
    if not logits.is_cpu and (obstacle := against_device(logits)):
        return obstacle
    tokens, classes, hidden = _tokens(chain), _size(chain.classes), _size(value(matmul.input).shape[-1])
    trains = value(chain.loss).requires_grad
    if precision != "exact" and trains and matmul.dtype == torch.bfloat16 and not request.has_divergence:
        has_gain = why_no_gain(logits.device, tokens, hidden, classes, workspace_bytes) is None
        if has_gain and not recomputed and _takes_fewest_matmuls(chain, matmul, request, workspace_bytes):
            return None
    # What the op holds in place of the logits: its workspace, and in the fallback a wide sum and copies besides.
    trains_weight = trains and any(value(term.weight).requires_grad for term in matmul.terms)
    weights = 2 * trains_weight * request.gradient_sets + bool(matmul.adapters)
    sums, teachers = weights * classes * hidden + 4 * tokens * hidden, tokens * classes * request.teacher_itemsize
    if (tokens * classes - sums) * matmul.dtype.itemsize + teachers > workspace_bytes:
        return None
    if logits.is_cpu and tokens * classes + sums <= _TOY_ELEMENTS:
        return None
    if logits.is_cpu:
        slower = "on the CPU only a saving of memory is a gain"
    elif request.has_divergence:
        slower = "a divergence is fused only to save memory"
    elif matmul.adapters:
        slower = "an adapter has the op copy the weight"
    elif tokens < hidden or classes < max(7 * hidden, _FEWEST_CLASSES_OF_A_MATMUL):
        slower = "the weight and the hidden states cost more than the logits"
    elif tokens * classes * hidden < _FEWEST_MULTIPLICATIONS[cuda_graphs]:
        slower = "the gain would not cover the op's launches"
    elif trains and (recomputed or not _takes_fewest_matmuls(chain, matmul, request, workspace_bytes)):
        slower = "backward would repeat a matrix product"
    elif matmul.dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32":
        slower = "our TF32 products are slower than cuBLAS's"
    elif not _runs_at_full_speed(matmul):
        slower = "our products are tuned for Hopper and a weight with aligned rows"
    else:
        return None
    return _no_gain(f"at {tokens} x {hidden} x {classes} the logits fit in our workspace, and {slower}")


def _takes_fewest_matmuls(chain: Chain, matmul: Matmul, request: Request, workspace_bytes: int) -> bool:
    def stand_in(node: Any, *shape: int) -> Any:
        return node and torch.empty(shape, dtype=matmul.dtype, device="meta", requires_grad=value(node).requires_grad)

    tokens, classes, hidden = _tokens(chain), _size(chain.classes), _size(value(matmul.input).shape[-1])
    factors = (value(step.factor) for step in chain.steps if isinstance(step, Scale))
    learned = next((factor for factor in factors if isinstance(factor, Tensor) and factor.requires_grad), None)
    transform = LogitTransform(logit_scale=learned, softcap=1.0 if chain.has(Tanh) else None)
    loss = Loss(
        request.target,
        classes,
        request.reduction,
        label_smoothing=request.label_smoothing,
        transform=transform,
    )
    bias = stand_in(matmul.bias or next(iter(matmul.added_biases), None), classes)
    head = Head(stand_in(matmul.input, tokens, hidden), stand_in(matmul.weight, classes, hidden), bias)
    with torch.enable_grad():
        return any(choose_schedule(head, loss, workspace_bytes, several_ids=request.several_ids).in_forward)


def _runs_at_full_speed(matmul: Matmul) -> bool:
    weight = value(matmul.weight)
    row, column = (_size(stride) for stride in weight.stride()[:: -1 if matmul.transposed else 1])
    return torch.cuda.get_device_capability(weight.device)[0] == 9 and column == 1 and row % 8 == 0
