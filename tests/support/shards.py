"""Makes a sharded call look like an unsharded one, so that the same references judge it."""

import torch
import torch.distributed as dist


class _Columns(torch.autograd.Function):
    """One rank's slice. Its backward joins the ranks' gradients."""

    @staticmethod
    def forward(ctx, whole, dim, start, width, group):
        ctx.shape, ctx.place, ctx.group = whole.shape, (dim, start, width), group
        return whole.narrow(dim, start, width).clone()

    @staticmethod
    def backward(ctx, gradient):
        whole = gradient.new_zeros(ctx.shape)
        whole.narrow(*ctx.place).copy_(gradient)
        dist.all_reduce(whole, group=ctx.group)
        return whole, None, None, None, None


def shard_of(arguments, group, widths=None):
    """This rank's arguments. Without `widths` the shards are equal."""
    by_class = {"linear_weight": 0, "linear_bias": 0} if "linear_weight" in arguments else {"input": -1}
    by_class |= {"teacher_weight": 0, "teacher_bias": 0}
    if "dim" in arguments or (arguments["input"].dim() > 1 and "target" in arguments and "input" in by_class):
        by_class["input"] = arguments.get("dim", 1)
    name, dim = next(iter(by_class.items()))
    columns, mine = arguments[name].shape[dim], {"group": group}
    if "target" in arguments and arguments["target"].is_floating_point():
        by_class["target"] = by_class.get("input", -1)
    if widths is None:
        widths = [columns // group.size()] * group.size()
    else:
        size = arguments.get("vocab_size", columns)
        mine |= {"vocab_start": min(size, sum(widths[: group.rank()])), "vocab_size": size}
    assert sum(widths) == columns
    place = sum(widths[: group.rank()]), widths[group.rank()]
    for name, dim in by_class.items():
        if name in arguments:
            mine[name] = _Columns.apply(arguments[name], dim, *place, group)
    return arguments | mine


def assert_same_on_all_ranks(tensor, group):
    mine = tensor.detach().cpu().reshape(-1).view(torch.uint8)
    theirs = [torch.empty_like(mine) for _ in range(group.size())]
    dist.all_gather(theirs, mine, group=group)
    assert all(torch.equal(mine, other) for other in theirs)


def over(group, function, widths=None):
    """`function` for whole arguments, run on shards. Every rank must get the same bits."""

    def whole(**arguments):
        output = function(**shard_of(arguments, group, widths))
        for field in output if isinstance(output, tuple) else [output]:
            if field is not None:
                assert_same_on_all_ranks(field, group)
        return output

    return whole


def uneven(columns, group):
    """Widths that are ragged, and on four ranks include an empty one."""
    third = columns // 3 + 1
    return [columns - third, third] if group.size() == 2 else [third, 0, columns - third - 3, 3]
