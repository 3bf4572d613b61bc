"""`_linear_cross_entropy_backward`, which every linear op calls unless its forward has computed the gradients."""

import torch
from torch import Tensor

from ..._runtime.op import op
from ..._runtime.torch_internals import keeps_graph
from ..common.autograd import option_buffers
from ..common.spec import Gradients, Wanted
from .passes import PASSES, Passes
from .spec import BackwardArgs, BackwardResults, Head, HeadGradients, SavedLogits, SavedLogitsUse

_OVERWRITTEN = "fused_losses_overwritten"  # an attribute of the storage of saved logits


def gradient_buffers(head: Head, wanted: Wanted, classes: int, wide_weight: bool = False) -> HeadGradients:
    """The rows of padding, which no pass writes, are zero."""

    def by_class(like: Tensor, dtype: torch.dtype) -> Tensor:
        buffer = like.new_empty(like.shape, dtype=dtype)
        if classes < like.shape[0]:
            buffer[classes:].zero_()
        return buffer

    input, weight, bias = head
    return HeadGradients(
        input.new_empty(input.shape) if wanted.grad_input else None,
        by_class(weight, torch.float32 if wide_weight else weight.dtype) if wanted.grad_weight else None,
        by_class(bias, bias.dtype) if wanted.grad_bias and bias is not None else None,
    )


def _buffers(args: BackwardArgs, wanted: Wanted) -> BackwardResults:
    head, loss = args.head, args.loss
    return BackwardResults(gradient_buffers(head, wanted, loss.classes), option_buffers(head.input, loss, wanted))


def spare_beside(saved_logits: SavedLogits | None, head: Head, workspace_bytes: int) -> int:
    """What saved logits leave of the workspace, and the memory of the input's gradient, which does not exist yet."""
    if saved_logits is None:
        return workspace_bytes
    held_bytes = sum(each.nbytes for each in saved_logits if each is not None)
    return max(1 + workspace_bytes // 256, workspace_bytes - held_bytes + head.input.nbytes)


def as_only_reader(args: BackwardArgs, saved_logits: SavedLogits | None) -> BackwardArgs:
    use: SavedLogitsUse = "read" if saved_logits is None else "overwrite"
    return args._replace(saved_logits=saved_logits, use=use)


def _settle_use(args: BackwardArgs) -> BackwardArgs:
    """A traced graph knows neither whether backward will run again, nor which calls its compiler has merged."""
    if args.use == "read" or args.saved_logits is None or not args.saved_logits.unless_stub(args.head):
        return args
    storage = args.saved_logits.values.untyped_storage()
    if getattr(storage, _OVERWRITTEN, False):
        return args._replace(use="refill before")
    if keeps_graph():
        return args._replace(use="refill after")
    setattr(storage, _OVERWRITTEN, True)
    return args


def _multiply(passes: Passes, args: BackwardArgs, wanted: Wanted) -> BackwardResults:
    # The pass allocates the input's gradient last, in the place of its workspace.
    head, options = _buffers(args, wanted._replace(grad_input=False))
    request = args.head, args.loss, args.coefficients, args.saved_logits, args.workspace_bytes
    grad_input = passes.backward(*request, Gradients(*head, *options), wanted.grad_input)
    return BackwardResults(head._replace(input=grad_input), options)


def _in_place(passes: Passes, args: BackwardArgs, saved: SavedLogits) -> BackwardResults:
    """The input's gradient comes first, so that its sums can have the memory of the weight's."""
    head, loss, wanted = args.head, args.loss, args.wanted

    def refill() -> None:
        passes.forward(head, loss, False, None, spare_beside(saved, head, args.workspace_bytes), saved_logits=saved)

    if args.use == "refill before":
        refill()
    passes.grad_saved_logits(head, loss, args.coefficients, saved, saved.values)
    spare_bytes = max(0, args.workspace_bytes - saved.values.nbytes) + wanted.grad_weight * head.linear_weight.nbytes
    ready = args._replace(saved_logits=SavedLogits(saved.values, None), workspace_bytes=max(1, spare_bytes))
    found = _multiply(passes, ready, Wanted(grad_input=True)) if wanted.grad_input else None
    if found is None or wanted.grad_weight or wanted.grad_bias:
        rest = _multiply(passes, ready, wanted._replace(grad_input=False))
        found = rest._replace(head=rest.head._replace(input=None if found is None else found.head.input))
    if args.use == "refill after":
        refill()
    return found


@op(
    "_linear_cross_entropy_backward",
    PASSES,
    sizes=lambda args: [args.loss.classes],
    settle=_settle_use,
    flops=lambda args: args.head.flops(args.wanted, with_logits=False),
)
def backward(passes: Passes, args: BackwardArgs) -> BackwardResults:
    if args.use == "read" or args.saved_logits is None:
        return _multiply(passes, args, args.wanted)
    saved, recomputing = args.saved_logits.unless_stub(args.head), args._replace(saved_logits=None)
    if args.head.input.is_meta:  # the op is being precompiled, so add what other token counts need
        _multiply(passes, recomputing, args.wanted)
        saved = SavedLogits.empty(args.head.input, args.loss.classes)
    return _multiply(passes, recomputing, args.wanted) if saved is None else _in_place(passes, args, saved)


backward.register_fake(lambda args: _buffers(args, args.wanted))
