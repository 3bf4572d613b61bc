"""Each way to take one step of a case: forward, and backward if the case has one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import torch_fused_losses as tfl

from .cases import Case

Step = Callable[[], tuple[Tensor, ...]]  # returns the loss, then the gradients
LossFunction = Callable[..., Tensor]  # statistics come as columns of one tensor

LOOP_TOKENS = 4096  # on these vocabularies, a chunk's logits take about as much as our default workspace
TRL_CLASSES = 32768  # in a tile, as in its trainers
FLOOR_TOKENS = 16384  # the floor takes more tokens in chunks, since their logits would not fit


@dataclass
class Inputs:
    operands: tuple[Tensor, ...]  # the logits, or the hidden states and the weight
    target: Tensor
    upstream: Tensor


@torch.no_grad()
def _make_peaked(case: Case, operands: tuple[Tensor, ...]) -> Tensor:
    """Give the classes Zipf's law with the exponent 1.5, in place. It returns targets drawn from the softmax."""
    prior = -1.5 * torch.arange(1, case.classes + 1).log()
    if case.hidden is None:
        parts = (part.float() for part in operands[0].add_(prior).split(1024))
    else:
        operands[0][:, 0], operands[1][:, 0] = 8, prior / 8
        weight = operands[1].float()
        parts = (F.linear(part.float(), weight) for part in operands[0].split(1024))
    if cap := case.softcap:
        parts = (cap * torch.tanh(part / cap) for part in parts)
    drawn = torch.Size(case.index_shape[1:]).numel()
    return torch.cat([part.softmax(1).multinomial(drawn) for part in parts]).view(case.index_shape)


def make_inputs(case: Case, device: str = "cuda") -> Inputs:
    torch.manual_seed(0)
    with torch.device(device):
        operands: tuple[Tensor, ...]
        if case.hidden is None:
            operands = (torch.randn(case.tokens, case.classes, dtype=case.dtype).requires_grad_(),)
        else:
            weight = torch.randn(case.classes, case.hidden).mul_(2 / case.hidden**0.5).to(case.dtype)
            operands = (
                torch.randn(case.tokens, case.hidden, dtype=case.dtype).requires_grad_(case.use != "no-grad"),
                weight.requires_grad_(not case.is_frozen),
            )
        target = (
            _make_peaked(case, operands) if case.rows == "peaked" else torch.randint(case.classes, case.index_shape)
        )
        target[torch.randperm(case.tokens)[: round(case.ignored * case.tokens)]] = -100
        log_probs = 1 if case.has_support else target[0].numel()
        shape = (case.tokens, log_probs + case.has_entropy) if case.wants_statistics else (case.tokens,)
        return Inputs(operands, target, torch.ones(()) if reduction(case) == "mean" else torch.randn(shape))


def reduction(case: Case) -> str:
    return "none" if case.use == "per-token" or case.wants_statistics else "mean"


def _columns(case: Case, log_prob: Tensor, entropy: Tensor | None) -> Tensor:
    log_prob = log_prob.view(len(log_prob), -1)
    if entropy is None:
        return log_prob
    return torch.cat([log_prob, (entropy.detach() if case.has_support else entropy)[:, None]], 1)


def as_step(function: LossFunction, case: Case, inputs: Inputs) -> Step:
    wanted = [operand for operand in inputs.operands if operand.requires_grad]
    if case.precision == "autocast":
        function = torch.autocast("cuda", torch.bfloat16, cache_enabled=False)(function)

    def step() -> tuple[Tensor, ...]:
        loss = function(*inputs.operands, inputs.target)
        return (loss.detach(), *(torch.autograd.grad(loss, wanted, inputs.upstream) if wanted else ()))

    return step


def formula(case: Case, reduce: str | None = None) -> LossFunction:
    def loss(*arguments: Tensor) -> Tensor:
        *operands, target = arguments
        logits = operands[0] if case.hidden is None else F.linear(*operands)
        if case.softcap is not None:
            logits = case.softcap * torch.tanh(logits / case.softcap)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if not case.wants_statistics:
            return F.cross_entropy(logits, target, reduction=reduce or reduction(case))
        index, log_probs = target.view(len(target), -1), logits.log_softmax(1)
        live = index >= 0
        entropy = -(log_probs.exp() * log_probs).sum(1) * live[:, 0] if case.has_entropy else None
        if case.has_support:
            outside = torch.ones_like(logits, dtype=torch.bool).scatter(1, index.clamp(min=0), False)
            log_probs, target = logits.masked_fill(outside, -torch.inf).log_softmax(1), target[:, 0]
        if target.dim() == 1:  # Inductor fuses this backward, where that of `gather` needs a buffer of zeros
            return _columns(case, -F.nll_loss(log_probs, target, reduction="none"), entropy)
        return _columns(case, log_probs.gather(1, index.clamp(min=0)) * live, entropy)

    return loss


def loop(case: Case) -> LossFunction:
    """The compiled formula on chunks of tokens, each checkpointed so that its logits are freed."""
    compiled = torch.compile(lambda *part: checkpoint(formula(case), *part, use_reentrant=False), dynamic=False)

    def chunked(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        parts = zip(hidden.split(LOOP_TOKENS), target.split(LOOP_TOKENS), strict=True)
        return torch.cat([compiled(rows, weight, ids) for rows, ids in parts])

    return chunked


def gather(case: Case) -> LossFunction:
    """A support's log-probs from its rows of the weight, as one would write them without us."""

    def log_probs(hidden: Tensor, weight: Tensor, support: Tensor) -> Tensor:
        ids = torch.cat([support[:, :1], support.sort(1).values], 1)
        logits = torch.einsum("nd,nkd->nk", hidden, F.embedding(ids.clamp(min=0), weight)).float()
        if case.softcap is not None:
            logits = case.softcap * torch.tanh(logits / case.softcap)
        repeats = F.pad(ids[:, 2:] == ids[:, 1:-1], (1, 0))
        lse = logits[:, 1:].masked_fill(repeats, -torch.inf).logsumexp(1, keepdim=True)
        return (logits[:, :1] - lse) * (support[:, :1] >= 0)

    return log_probs


def one_rank() -> dist.ProcessGroup:
    """A group whose collectives run but cross no link, so that a rank's own work is what is timed."""
    if not dist.is_initialized():
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    assert dist.group.WORLD is not None
    return dist.group.WORLD


def ours(case: Case) -> LossFunction:
    group = one_rank() if case.use == "sharded" else None
    workspace = {} if case.hidden is None else {"workspace_bytes": case.workspace_bytes}

    def on_logits(logits: Tensor, target: Tensor) -> Tensor:
        return tfl.cross_entropy(logits, target, softcap=case.softcap, reduction=reduction(case), group=group)

    def fused(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return tfl.linear_cross_entropy(
            hidden,
            weight,
            target,
            softcap=case.softcap,
            reduction=reduction(case),
            workspace_bytes=case.workspace_bytes,
            group=group,
        )

    def statistics(*arguments: Tensor) -> Tensor:
        function: Callable[..., tfl.TokenStats] = tfl.token_stats if case.hidden is None else tfl.linear_token_stats
        *operands, target = arguments
        index, support = (target[:, 0], target) if case.has_support else (target, None)
        stats = function(*operands, index, support=support, softcap=case.softcap, entropy=case.has_entropy, **workspace)
        return _columns(case, stats.log_prob, stats.entropy)

    return statistics if case.wants_statistics else on_logits if case.hidden is None else fused


def liger(case: Case, **options: Any) -> LossFunction:
    from liger_kernel.transformers import LigerCrossEntropyLoss
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    if case.hidden is None:
        return LigerCrossEntropyLoss(softcap=case.softcap, reduction=reduction(case))
    return partial(liger_fused_linear_cross_entropy, softcap=case.softcap, reduction=reduction(case), **options)


def cce(case: Case, **options: Any) -> LossFunction:
    from cut_cross_entropy import linear_cross_entropy

    return partial(linear_cross_entropy, softcap=case.softcap, reduction=reduction(case), **options)


def trl(case: Case) -> LossFunction:
    from trl.kernels import ChunkedLogProbFunction

    outputs = ("entropy",) if case.has_entropy else ()

    def loss(hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        # It knows no ignored target, so its trainers drop those tokens first.
        target, support = (target[:, 0].contiguous(), target) if case.has_support else (target, None)
        live = (target >= 0).nonzero()[:, 0] if case.ignored else slice(None)
        arguments = hidden[live], weight, None, target[live], 1.0, TRL_CLASSES, case.softcap, 1.0, outputs
        log_prob, entropy, *_ = ChunkedLogProbFunction.apply(*arguments, None if support is None else support[live])
        if reduction(case) == "mean":
            return -log_prob.mean()
        values = _columns(case, log_prob, entropy) if case.wants_statistics else -log_prob
        result = values.new_zeros(case.tokens, *values.shape[1:])
        result[live] = values
        return result

    return loss


def megatron(case: Case) -> LossFunction:
    from megatron.core.fusions.fused_cross_entropy import fused_vocab_parallel_cross_entropy

    group = one_rank()

    def loss(*arguments: Tensor) -> Tensor:
        *operands, target = arguments
        logits = operands[0] if case.hidden is None else F.linear(*operands)
        return fused_vocab_parallel_cross_entropy(logits, target, group).mean()

    return loss


CONTENDERS: dict[str, Callable[[Case], LossFunction]] = {
    "ours": ours,
    "ours-compiled": lambda case: torch.compile(ours(case), fullgraph=True, dynamic=False),
    "backend": lambda case: torch.compile(formula(case), backend="fused_losses", dynamic=False),
    "eager": formula,
    "compile": lambda case: torch.compile(formula(case), dynamic=False),
    "loop": loop,
    "gather": lambda case: torch.compile(gather(case), dynamic=False),
    "liger": liger,
    "cce": cce,
    "trl": trl,
    "megatron": megatron,
}


def applies(name: str, case: Case) -> bool:
    if name not in CONTENDERS:
        return False
    if name == "megatron":  # it has no soft cap, and ignores no target
        return case.use == "sharded" and case.softcap is None and case.ignored == 0
    if case.use == "sharded":
        return name in ("ours", "ours-compiled", "eager", "compile")
    if name == "backend":  # it leaves alone an entropy, which reads all the log-probs, and a mask on the logits
        return not case.has_entropy and not case.has_support and case.use != "128MiB"
    if name == "gather":
        return case.hidden is not None and case.use == "support"
    if name == "loop":
        return case.hidden is not None and reduction(case) == "none"
    if name == "trl":
        return case.hidden is not None and case.use != "top-32"
    if name == "cce" and case.hidden is None:
        return False
    return not (name in ("liger", "cce") and case.wants_statistics)  # they only give losses


def copying(source: Tensor) -> Step:
    """An elementwise kernel, because a memcpy of some sizes, or in a CUDA graph, runs well below the bandwidth."""
    out = torch.empty_like(source)
    return lambda: (torch.neg(source, out=out),)


def bare_matmuls(heads: Sequence[tuple[Tensor, Tensor]]) -> Step:
    """For each pair of hidden states and a weight: the logits, and the gradients that the two require."""
    matmuls = []
    for live, given in heads:
        weight = F.pad(given.detach(), (0, 0, 0, -len(given) % 128))
        buffer, grad_weight = live.new_empty(min(len(live), FLOOR_TOKENS), len(weight)), torch.empty_like(weight)
        for hidden in live.detach().split(FLOOR_TOKENS):
            logits = buffer[: len(hidden)]
            matmuls.append((hidden, weight.T, logits))
            if live.requires_grad:
                matmuls.append((logits, weight, torch.empty_like(hidden)))
            if given.requires_grad:
                matmuls.append((logits.T, hidden, grad_weight))
    return lambda: tuple(torch.mm(left, right, out=out) for left, right, out in matmuls)


def floor(case: Case, inputs: Inputs) -> tuple[Step, float]:
    """A step that does only what no method can avoid, and the factor on its time."""
    if case.hidden is None:
        return copying(inputs.operands[0].detach()), 1.5

    live, weight = inputs.operands[0][inputs.target.view(case.tokens, -1)[:, 0] >= 0], inputs.operands[1]
    return bare_matmuls([(live.bfloat16(), weight.bfloat16()) if case.precision == "autocast" else (live, weight)]), 1.0


def exact(case: Case, inputs: Inputs) -> tuple[Tensor, ...]:
    """What a step should return, in float64, a few rows at a time."""
    first, *rest = inputs.operands
    weights = [weight.detach().double().requires_grad_(weight.requires_grad) for weight in rest]
    upstream = inputs.upstream.double()
    if reduction(case) == "mean":
        upstream = upstream.expand(case.tokens) / (inputs.target >= 0).sum()
    values, gradient = [], torch.empty_like(first, dtype=torch.float64)
    size = max(1, 2**27 // case.classes)
    for start in range(0, case.tokens, size):
        rows = slice(start, start + size)
        part = first[rows].detach().double().requires_grad_(first.requires_grad)
        value = formula(case, "none")(part, *weights, inputs.target[rows])
        values.append(value.detach())
        if first.requires_grad:
            value.backward(upstream[rows])
            assert part.grad is not None
            gradient[rows] = part.grad
    loss = (torch.cat(values) * upstream).sum() if reduction(case) == "mean" else torch.cat(values)
    return loss, *([gradient] if first.requires_grad else []), *(w.grad for w in weights if w.grad is not None)
