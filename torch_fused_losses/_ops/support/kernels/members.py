"""From a sorted support and an index to `Members`."""

import triton
import triton.language as tl

from ...._runtime.launch import launch
from ...common.kernels.plans import cdiv, id_tiling
from ...embedding_bag.kernels.tiles import search
from ...token_stats.kernels import locate_ids
from .. import spec
from ..spec import MemberArgs, Members

EMPTY, REFUSED = tl.constexpr(spec.EMPTY), tl.constexpr(spec.REFUSED)


# Triton keeps a device assert only in a debug build.
@triton.jit(do_not_specialize=["tokens"], debug=True)
def mark_members(
    support,
    index,
    ids,
    places,
    tokens,
    support_size,
    index_size,
    classes,
    ignore_index,
    OUTSIDERS: tl.constexpr,
    ROWS: tl.constexpr,
    IDS: tl.constexpr,
):
    """Of an id's repeats, the last is the member, since that is the one that `search` finds."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    present = row < tokens
    row_ids = ids + row[:, None] * (support_size + index_size if OUTSIDERS else support_size)
    ascending = support + tl.where(present, row, 0)[:, None] * support_size
    live = tl.zeros((ROWS,), tl.int32)
    for first in range(0, index_size, IDS):
        slot, at, inside = locate_ids(row, present, first, index_size, IDS)
        wanted = tl.load(index + at, inside, other=0)
        asked, valid = inside & (wanted != ignore_index), (wanted >= 0) & (wanted < classes)
        tl.device_assert(valid | ~asked, "torch_fused_losses: an id in index is neither a class id nor ignore_index")
        place = search(ascending, support_size, wanted)
        outside = asked & valid & (tl.load(ascending + place) != wanted)
        if OUTSIDERS:
            tl.store(row_ids + support_size + slot, tl.where(outside, wanted, EMPTY), inside)
            place = tl.where(outside, support_size + slot, place)
        else:
            tl.device_assert(~outside, "torch_fused_losses: an id in index is not in that token's support")
            valid &= ~outside
        tl.store(places + at, tl.where(asked, tl.where(valid, place, REFUSED), EMPTY), inside)
        live |= tl.max(asked.to(tl.int32), 1)

    for first in range(0, support_size, IDS):
        slot, at, inside = locate_ids(row, present, first, support_size, IDS)
        member, has_next = tl.load(support + at, inside, other=0), slot + 1 < support_size
        given, valid = inside & (live[:, None] != 0) & (member != ignore_index), (member >= 0) & (member < classes)
        tl.device_assert(valid | ~given, "torch_fused_losses: an id in support is neither a class id nor ignore_index")
        repeats = has_next & (tl.load(support + at + 1, inside & has_next, other=0) == member)
        tl.store(row_ids + slot, tl.where(given & ~repeats, tl.where(valid, member, REFUSED), EMPTY), inside)


def find_members(args: MemberArgs, out: Members) -> None:
    tokens, support_size = args.support.shape
    rows, ids = id_tiling(support_size)
    launch(
        mark_members,
        (cdiv(tokens, rows),),
        support=args.support,
        index=args.target,
        ids=out.ids,
        places=out.places,
        tokens=tokens,
        support_size=support_size,
        index_size=args.target.shape[1],
        classes=args.classes,
        ignore_index=args.ignore_index,
        OUTSIDERS=args.allows_outsiders,
        ROWS=rows,
        IDS=ids,
    )
