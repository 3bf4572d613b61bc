"""Arguments that cannot be right fail before any collective, and bad data fails on every rank."""

import pytest
import torch
import torch.distributed as dist
from cases import arguments, loss
from expecttest import assert_expected_inline
from helpers import each_mode, messages_of, traced
from ranks import fake_world, on_ranks
from shards import shard_of
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import parallelize_module

import torch_fused_losses as tfl

LOGITS, TARGET = torch.zeros(4, 8), torch.zeros(4, dtype=torch.int64)


@pytest.fixture
def group():
    with fake_world(1, 4) as world:
        yield world


def errors(*calls):
    with CommDebugMode() as collectives:
        found = messages_of(calls, (TypeError, ValueError))
    assert collectives.get_total_counts() == 0
    return found


def test_groups_and_shards(group):
    others, square = dist.new_group([0, 2]), init_device_mesh("cpu", (2, 2))
    elsewhere = DeviceMesh("cpu", [0, 2])
    options = [
        {"group": others},
        {"group": elsewhere},
        {"group": square},
        {"group": "tp"},
        {"vocab_start": 0},
        {"group": group, "vocab_start": 8},
        {"group": group, "vocab_start": 31, "vocab_size": 30},
        {"group": group, "vocab_start": -1, "vocab_size": 30},
        {"group": group, "vocab_start": 1.0, "vocab_size": 30},
        {"group": group, "vocab_size": 33},
        {"group": group, "vocab_size": 0},
        {"group": group, "weight": torch.ones(8)},
    ]
    assert_expected_inline(
        errors(*(lambda o=o: tfl.cross_entropy(LOGITS, TARGET, **o) for o in options)),
        """\
ValueError: this process is not a member of group: call the loss only on the group's ranks
ValueError: this process is not a member of group: call the loss only on the group's ranks
ValueError: group must be a 1-D mesh, got 2 dimensions; pass one, such as mesh['tp']
TypeError: group must be a process group or a 1-D device mesh, got str
ValueError: vocab_start places a shard among those of a group: pass group too, or leave it out
ValueError: vocab_start needs vocab_size, the number of classes on all ranks together
ValueError: vocab_start must be between 0 and vocab_size (30), got 31
ValueError: vocab_start must be between 0 and vocab_size (30), got -1
TypeError: vocab_start must be an int, got float
ValueError: vocab_size is 33, but 4 shards like this one have only 32 columns; if the shards differ in size, pass vocab_start
ValueError: vocab_size must be between 1 and the 32 columns of logits, got 0
ValueError: weight must hold one value per class, shape (32,), got (8,)""",
    )


def test_probabilities_and_direct_calls(group):
    ops, name = torch.ops.fused_losses, {"group_name": group.group_name, "group_size": 4}
    found = errors(
        lambda: tfl.cross_entropy(LOGITS, torch.zeros(4, 32, requires_grad=True), group=group),
        lambda: tfl.cross_entropy(LOGITS, torch.zeros(4, 16), group=group),
        lambda: ops.cross_entropy(LOGITS, TARGET, group_rank=4, **name),
        lambda: ops.linear_cross_entropy(LOGITS, LOGITS, TARGET, sequence_dim=0, **name),
        lambda: ops.linear_cross_entropy(LOGITS, LOGITS, TARGET, sequence_dim=0, sequence_length=4, **name),
    )
    assert_expected_inline(
        found,
        """\
ValueError: a probability target that requires a gradient must be sharded like the logits: pass this rank's 8 columns
ValueError: a floating-point target holds probabilities and must have input's shape (4, 8), got (4, 16); for class ids pass target.long()
ValueError: group_rank must be one of the group's 4 ranks, got 4
ValueError: sequence_dim, sequence_length and group_name must be given together
ValueError: rank 0 must hold 1 of the sequence's 4 tokens, got 4""",
    )


def test_a_hidden_gradient_that_would_be_summed_twice(group):
    class _CopyToModelParallelRegion(torch.autograd.Function):
        forward = staticmethod(lambda ctx, hidden: hidden)

    copied = _CopyToModelParallelRegion.apply(torch.zeros(5, 8, requires_grad=True))
    for function in (tfl.linear_cross_entropy, tfl.linear_token_stats):
        with pytest.raises(ValueError, match="pass the hidden states from before that copy"):
            function(copied[:-1].bfloat16(), LOGITS.bfloat16(), TARGET, group=group)


def test_placements(group):
    line, square = DeviceMesh.from_group(group, "cpu"), init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))

    def placed(tensor, *placements, mesh=line):
        return DTensor.from_local(tensor, mesh, placements)

    logits, weight = placed(LOGITS, Shard(1)), placed(LOGITS, Shard(0))
    found = errors(
        lambda: tfl.cross_entropy(placed(LOGITS, Shard(0)), TARGET),
        lambda: tfl.token_stats(placed(LOGITS, Replicate()), TARGET),
        lambda: tfl.cross_entropy(placed(LOGITS, Partial()), TARGET),
        lambda: tfl.cross_entropy(placed(LOGITS, Shard(0), Shard(1), mesh=square), TARGET),
        lambda: tfl.cross_entropy(logits, TARGET, dim=2),
        lambda: tfl.cross_entropy(logits, TARGET, vocab_start=0),
        lambda: tfl.cross_entropy(logits, TARGET, vocab_size=33),
        lambda: tfl.cross_entropy(logits, placed(TARGET[:1], Shard(0))),
        lambda: tfl.cross_entropy(logits, placed(TARGET, Replicate(), mesh=square["tp"])),
        lambda: tfl.cross_entropy(LOGITS, placed(TARGET, Replicate())),
        lambda: tfl.linear_cross_entropy(LOGITS, placed(LOGITS, Shard(1)), TARGET),
        lambda: tfl.linear_cross_entropy(placed(LOGITS, Shard(1)), placed(torch.zeros(4, 32), Shard(0)), TARGET),
        lambda: tfl.linear_cross_entropy(placed(LOGITS, Partial()), weight, TARGET),
        lambda: tfl.linear_cross_entropy(LOGITS, weight, TARGET, linear_bias=torch.zeros(16)),
        lambda: tfl.linear_token_stats(placed(LOGITS, Replicate()), LOGITS, TARGET),
        lambda: parallelize_module(torch.nn.Linear(8, 8), line, tfl.nn.VocabParallel()),
        lambda: tfl.nn.VocabParallel(input_layouts=Partial()),
    )
    assert_expected_inline(
        found,
        """\
ValueError: input must be sharded on its classes, as Shard(1), and is Shard(dim=0); redistribute it, or pass a plain tensor
ValueError: logits must be sharded on its classes, as Shard(1), and is Replicate(); redistribute it, or pass a plain tensor
ValueError: input has placement Partial(sum); redistribute it to Shard or Replicate
ValueError: input is on a 2-D device mesh: its classes must be sharded over a 1-D one. Under FSDP, call the loss inside the module's forward, as LinearHead does
ValueError: dim must name one of input's 2 dimensions, got 2
ValueError: input is a DTensor, which knows its own shard: leave out group and vocab_start
ValueError: vocab_size must be between 1 and the 32 columns of logits, got 33
ValueError: target is sharded, but every rank needs all of it: pass target.full_tensor()
ValueError: target is on another device mesh than the classes are sharded over; redistribute it
TypeError: target is a DTensor and input is not: pass target.to_local()
ValueError: linear_weight must be sharded on its classes, as Shard(0), and is Shard(dim=1); redistribute it, or pass a plain tensor
ValueError: input is sharded on its hidden dimension; replicate it, or shard its tokens
ValueError: input has placement Partial(sum); redistribute it to Shard or Replicate
TypeError: linear_weight is a DTensor and linear_bias is not: shard both on the classes
TypeError: input is a DTensor and linear_weight is not: pass input.to_local()
TypeError: VocabParallel shards a torch_fused_losses.nn.LinearHead, got Linear
ValueError: input_layouts must be Replicate() or Shard(token dimension), got Partial(sum)""",
    )


@pytest.mark.parametrize(
    ("options", "compiled"), [({}, False), ({}, True), ({"hidden": 8}, False), ({"ids": (3,)}, False)], ids=str
)
@pytest.mark.parametrize("bad", [-1, 8])
@on_ranks(2, 4)
def test_a_bad_target_fails_on_every_rank(group, options, compiled, bad):
    made = arguments("cpu", width=8, **options)
    made["index" if "ids" in options else "target"].view(-1)[5] = bad
    with pytest.raises(IndexError, match=rf"class id {bad} is out of bounds.*\[0, 8\)"):
        traced(loss, compiled)(**shard_of(made, group))


@each_mode
@on_ranks(4)
def test_a_target_that_is_bad_on_one_rank_fails_on_all(group, compiled):
    made = shard_of(arguments("cpu", width=8), group)
    made["target"][0] = 99 if group.rank() == 2 else 0
    with pytest.raises(RuntimeError, match="the ranks have different targets"):
        traced(loss, compiled)(**made)


@pytest.mark.parametrize("other", [[6, 1], [2, 5]], ids=["reordered", "of equal sum"])
@on_ranks(2)
def test_different_targets_fail_on_every_rank(group, other):
    with pytest.raises(RuntimeError, match="the ranks have different targets"):
        tfl.cross_entropy(torch.zeros(2, 4), torch.tensor(other if group.rank() else [1, 6]), group=group)


@each_mode
@pytest.mark.parametrize("name", ["input", "weight", "sample_weight", "logit_scale", "temperature", "z_loss"])
@on_ranks(2)
def test_an_argument_that_differs_fails_on_every_rank(group, name, compiled):
    options = {"weight": True, "sample_weight": True, "logit_scale": "learned", "temperature": "by token"}
    made = shard_of(arguments("cpu", width=8, hidden=16, z_loss=0.1, **options), group)
    if group.rank():
        made[name] = made[name] * 2 if name in ("logit_scale", "z_loss") else made[name].flip(0)
    with pytest.raises(RuntimeError, match="the ranks have different"):
        traced(loss, compiled)(**made)


@pytest.mark.parametrize("tokens", [1, 37, 3000])
@on_ranks(2)
def test_ranks_may_differ_in_their_last_bits_and_at_ignored_tokens(group, tokens):
    made = arguments("cpu", torch.bfloat16, (tokens,), width=8, hidden=16, ignored=0.25 * (tokens > 1))
    expected, made = loss(**made), shard_of(made, group)
    if group.rank():
        noisy = made["input"] + 2**-8 * torch.randn_like(made["input"])
        made["input"] = noisy.masked_fill((made["target"] == -100)[:, None], 99)
    torch.testing.assert_close(loss(**made), expected, rtol=0.01, atol=0.01)


@pytest.mark.parametrize(
    ("widths", "starts"),
    [([4, 4, 2, 2], None), ([3, 4, 5, 4], None), ([4] * 4, [0] * 4), ([4] * 4, [0, 4, 7, 12])],
    ids=["unequal", "unequal about their mean", "all first", "overlap and gap"],
)
@on_ranks(4)
def test_shards_that_do_not_cover_the_vocabulary_fail_on_every_rank(group, widths, starts):
    place = {} if starts is None else {"vocab_start": starts[group.rank()], "vocab_size": 16}
    with pytest.raises(RuntimeError, match="the shards overlap or leave a gap"):
        tfl.cross_entropy(torch.zeros(4, widths[group.rank()]), TARGET, group=group, **place)
