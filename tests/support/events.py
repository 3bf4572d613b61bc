"""Things that a program may do to a tensor, besides computing with it. Each takes the tensor and returns nothing."""

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint


@torch.library.custom_op("other_library::triple", mutates_args=["written"])
def triple(read: torch.Tensor, written: torch.Tensor) -> None:
    written.mul_(3)


@torch.library.custom_op("other_library::triple_each", mutates_args=["tensors"])
def triple_each(tensors: list[torch.Tensor]) -> None:
    for tensor in tensors:
        tensor.mul_(3)


class ReverseGradientInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        ctx.mark_dirty(tensor)
        return tensor

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class WriteUndeclared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor):
        tensor.data.mul_(3)
        return tensor.sum()

    @staticmethod
    def backward(ctx, gradient):
        return None


def hook(tensor):
    tensor.register_hook(lambda gradient: 3 * gradient)


@torch.compiler.allow_in_graph
def opaque_hook(tensor):
    hook(tensor)
    return tensor.sum()


@torch.compiler.allow_in_graph
def opaque_write(tensor):
    return tensor.mul_(3).sum()


def set_item(tensor):
    tensor[..., 0] = 2


def with_out(tensor):
    torch.mul(tensor.detach(), 3, out=tensor.detach())


def as_running_mean(tensor):
    mean = tensor.detach()[(0,) * (tensor.dim() - 1)]
    F.batch_norm(torch.stack([mean + 2, mean + 4]), mean, torch.ones_like(mean), training=True, momentum=0.5)


def other_memory(tensor):
    with torch.no_grad():
        tensor.set_(tensor * 3)


def through_an_alias_that_moves_on(tensor):
    alias = tensor.detach()
    alias.mul_(3)
    alias.set_(torch.zeros_like(alias))


def through_numpy(tensor):
    tensor.detach().cpu().numpy()[..., 0] = 2


def saved_elsewhere(tensor):
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, torch.clone):
        tensor.mul_(tensor.new_full((), 3))


WRITES = {
    "method": lambda t: t.mul_(3),
    "operator": lambda t: t.__imul__(3),
    "item": set_item,
    "view": lambda t: t[0].add_(t.detach()[0].sin()),
    "split": lambda t: t.detach().unbind(-1)[0].fill_(2),
    "out": with_out,
    "inplace": lambda t: F.relu(t, True),
    "data": lambda t: t.data.mul_(3),
    "foreach": lambda t: torch._foreach_mul_([t], 3.0),
    "ATen": lambda t: torch.ops.aten.mul_.Scalar(t, 3),
    "running mean": as_running_mean,
    "custom op": lambda t: triple(t.new_ones(()), t.detach()),
    "custom op by keyword": lambda t: torch.ops.other_library.triple(written=t.detach(), read=t.new_ones(())),
    "custom op on a list": lambda t: triple_each([t.new_ones(()), t.detach()]),
    "allow_in_graph write": opaque_write,
    "Function write": lambda t: WriteUndeclared.apply(t),
    "vmap": lambda t: torch.vmap(lambda row: row.mul_(3))(t.detach()),
    "NumPy": through_numpy,
    "set_": other_memory,
    "set_ of an alias": through_an_alias_that_moves_on,
    "saved-tensor hooks": saved_elsewhere,
}
SHAPE_CHANGES = {
    "transpose_": lambda t: t.transpose_(0, -1),
    "unsqueeze_": lambda t: t.unsqueeze_(0),
    "resize_": lambda t: t.detach().resize_(1).fill_(2),
}
AUTOGRAD_CHANGES = {
    "hook": hook,
    "allow_in_graph hook": opaque_hook,
    "hook in a checkpoint": lambda t: checkpoint(opaque_hook, t, use_reentrant=False),
    "retain_grad": lambda t: t.retain_grad(),
    "detach_": lambda t: t.detach_(),
    "requires_grad_": lambda t: t.detach_().requires_grad_(),
    "mark_dirty": lambda t: ReverseGradientInPlace.apply(t),
}
EVENTS = WRITES | SHAPE_CHANGES | AUTOGRAD_CHANGES
# Dynamo ends the graph at these, on some or all versions of PyTorch.
BREAK_THE_GRAPH = {"saved-tensor hooks", "resize_", "retain_grad", "requires_grad_"}
