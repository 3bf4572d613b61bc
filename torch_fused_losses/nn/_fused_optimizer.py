"""`fuse_optimizer`, for a module with one table and for a collection."""

import gc
import sys
import warnings
from collections.abc import Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from .._ops.common.dtypes import statistics_dtype
from .._ops.embedding_bag.collection.spec import Optimizer
from .._ops.embedding_bag.spec import NO_SEED, SEEDS, STATES, Rule
from .._runtime.checks import check_integer, check_number, check_scalar, check_tensor
from .._runtime.gate import overlaps_itself
from .._runtime.training_internals import is_replica
from ._optimizer_state import STATE_NAMES, KeepsOptimizerState

Self = TypeVar("Self", bound="FusedOptimizer")

SHARDED = (
    "fuse_optimizer cannot update a table that is a DTensor, or that FSDP gathers into a copy: "
    "pass this module's parameters to fully_shard as ignored_params, or train it with an optimizer"
)
UNFROZEN = "after fuse_optimizer the table has no gradient: call requires_grad_(False) on each table's weight"


class Table(torch.nn.EmbeddingBag, KeepsOptimizerState):
    """Holds a table and its optimizer's state, and knows whether a step could reach the table."""

    _was_sharded = False  # only a module without a mesh asks

    def __setattr__(self, name: str, value: Any) -> None:
        # During a call, FSDP's table is a plain parameter like any other. It assigns the shard between calls.
        if name == "weight" and isinstance(value, DTensor):
            self._was_sharded = True
        super().__setattr__(name, value)

    def _local(self, tensor: Tensor) -> Tensor:
        """This rank's rows of the table or of a state."""
        return tensor

    def _spread(self, rows: Tensor) -> Tensor:
        """The inverse of `_local`."""
        return rows


class CollectedTable(Table):
    """One of a collection's, whose optimizer steps all or none."""

    def requires_grad_(self, requires_grad: bool = True) -> "CollectedTable":
        is_fused = "adagrad_sum" in self._buffers  # every kind registers it, if only as None
        if is_fused and not requires_grad and not self.weight.requires_grad:
            raise RuntimeError(
                "fuse_optimizer would go on training this table with the others: freeze the whole collection, or keep "
                "the table in a collection of its own"
            )
        return super().requires_grad_(requires_grad)


def check_table(holder: Table) -> None:
    """A step must reach the memory that the next lookup reads."""
    if not isinstance(holder, Table):
        raise TypeError(
            "fuse_optimizer cannot train a table whose module has been replaced: keep it, and assign only its weight"
        )
    if is_replica(holder):
        raise RuntimeError(
            "DataParallel copies this table for each call, so fuse_optimizer's steps would be lost: "
            "keep the module outside DataParallel, or train it with an optimizer"
        )
    if "weight" not in holder._parameters:
        raise RuntimeError(
            "this table is computed for each call, as by pruning, weight_norm or a parametrization, so "
            "fuse_optimizer's steps would be lost: make it a parameter again with prune.remove or "
            "remove_parametrizations, or train it with an optimizer"
        )
    if isinstance(holder._local(holder.weight), DTensor):
        raise RuntimeError(SHARDED)
    if not holder.weight.is_contiguous() and overlaps_itself(holder.weight):
        raise RuntimeError(
            "this table's elements share memory, as after expand, so fuse_optimizer cannot update one row alone: "
            "clone the table"
        )
    # Were forward to change the table too, torch.compile would copy all of it in each step.
    if holder.max_norm is not None:
        raise ValueError("fuse_optimizer does not work with max_norm: use sparse=True and an optimizer")


def _refuse_if_partly_frozen(holders: Sequence[Table]) -> None:
    if len({holder.weight.requires_grad for holder in holders}) > 1:
        raise ValueError(
            "some of these tables are frozen, but fuse_optimizer trains all: keep the frozen ones in a collection of "
            "their own, or, to train them too, call requires_grad_ on the whole collection first"
        )


def _warn_if_tied(holders: Sequence[Table]) -> None:
    """Whether the other module is trained or only reads the table cannot be told, so this is no error."""
    # A parameter does not know its modules. The search is slow, and needless if its holder alone refers to it.
    shared = {id(h.weight) for h in holders if h.weight.requires_grad and sys.getrefcount(h._parameters["weight"]) > 2}
    own = set(map(id, holders))
    for other in gc.get_objects() if shared else ():
        if issubclass(type(other), torch.nn.Module) and id(other) not in own:
            if not shared.isdisjoint(map(id, vars(other).get("_parameters", {}).values())):
                warnings.warn(
                    f"this table is tied to another {type(other).__name__}, which fuse_optimizer freezes with it: "
                    "only fused lookups train the table. Untie them, or, if that is meant, call "
                    "weight.requires_grad_(False) first",
                    stacklevel=3,
                )
                return


def _checked_rule(kind: str, eps: float | None, betas: Any, decay: float, is_random: bool, seed: int) -> Rule:
    if not isinstance(kind, str) or kind not in STATES:
        raise ValueError(f"kind must be one of {', '.join(map(repr, STATES))}, got {kind!r}")
    eps = (1e-8 if kind == "adam" else 1e-10) if eps is None else check_number("eps", eps)
    if eps < torch.finfo(torch.float32).tiny:
        raise ValueError(f"eps must be positive in float32, got {eps}")
    if not isinstance(betas, Sequence) or len(betas) != 2 or not all(0 <= check_number("betas", b) < 1 for b in betas):
        raise ValueError(f"betas must be two numbers from 0 to below 1, got {betas!r}")
    if check_number("weight_decay", decay) < 0:
        raise ValueError(f"weight_decay must not be negative, got {decay}")
    if not 0 <= (seed := check_integer("seed", seed)) < 2**64:
        raise ValueError(f"seed must be from 0 to 2**64 - 1, got {seed}")
    folded = seed % SEEDS if is_random else NO_SEED
    return Rule(eps, kind, float(betas[0]), float(betas[1]), float(decay), folded)


class FusedOptimizer(KeepsOptimizerState):
    """A module whose backward can be its tables' optimizer."""

    lr: Tensor
    step: Tensor
    _updates: Tensor  # counts the steps where the rule has no `step`
    _anchor: torch.nn.Parameter
    _rule: tuple[Any, ...] | None = None  # a `Rule`'s fields, so that a pickle names no class of the ops

    def _holders(self) -> Sequence[Table]:
        raise NotImplementedError

    def _optimizer(self) -> Optimizer:
        assert self._rule is not None
        step = self._buffers.get("step")
        return Optimizer(self._updates if step is None else step, self.lr, Rule(*self._rule))

    def _grown_state(self, holder: Table, name: str, rule: Rule) -> Tensor:
        """The state so far, with zeros for rows that have been appended to the table."""
        table, state = holder._local(holder.weight).detach(), holder._buffers.get(name)
        shape, wide = rule.state_shape(table), statistics_dtype(table)
        if state is None:
            return table.new_zeros(shape, dtype=wide)
        state = holder._local(state)
        if state.dim() != len(shape) or state.shape[1:] != shape[1:] or len(state) > len(table):
            raise ValueError(
                f"{name} has shape {tuple(state.shape)}, and the table {len(table)} rows: assign it the sums of "
                "the rows that were kept, or None to start anew"
            )
        state = state.to(table.device, wide).contiguous()
        missing = len(table) - len(state)
        return torch.cat([state, state.new_zeros((missing, *shape[1:]))]) if missing else state

    def _steps_so_far(self, rule: Rule, like: Tensor) -> Tensor:
        """Adam's corrections must start anew when its state does."""
        step, names = self._buffers.get("step"), STATES[rule.kind]
        is_kept = all(holder._buffers.get(name) is not None for holder in self._holders() for name in names)
        if step is None or not is_kept:
            return like.new_zeros((), dtype=torch.int64)
        return step.to(like.device, torch.int64).reshape(())

    def fuse_optimizer(
        self: Self,
        kind: str,
        lr: float | Tensor,
        eps: float | None = None,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        stochastic_rounding: bool = False,
        seed: int = 0,
    ) -> Self:
        """From now on backward updates the rows that were looked up, in place, and the tables get no gradient.

        Call it again after appending rows to a table. Each backward takes a step, so gradients do not accumulate,
        and it may pass through only one call of the module.
        `GradScaler`, and data parallelism that replicates or shards a table, raise.

        Args:
            kind: "sgd"; "adagrad"; "rowwise_adagrad", which keeps one sum of squares for each row; or "adam", which is
                `torch.optim.SparseAdam`. Their state is in the state dict.
            lr: Becomes the buffer `lr`, to be changed in place. A 0-d tensor on the tables' device is shared.
            eps: Added to the root of the squares. By default 1e-10, or 1e-8 for Adam.
            betas: Adam's.
            weight_decay: Shrinks each row that is looked up by `lr * weight_decay` of itself, as `AdamW` does.
            stochastic_rounding: Round a 16-bit table's steps up or down at random, so that small ones add up.
            seed: Of that rounding, whose numbers depend only on it, the step's number and the element.
        """
        rule, holders = _checked_rule(kind, eps, betas, weight_decay, stochastic_rounding, seed), self._holders()
        for holder in holders:
            check_table(holder)
            if holder.weight.is_meta:
                raise ValueError(
                    "the meta device cannot hold a learning rate: call fuse_optimizer once the table has data"
                )
        if self._rule is None:  # later all are frozen, except one that has just been replaced
            _refuse_if_partly_frozen(holders)
        table = holders[0]._local(holders[0].weight).detach()
        if isinstance(lr, Tensor):
            check_tensor("lr", lr, table, (torch.float32, torch.float64))
            check_scalar("lr", lr)
        elif check_number("lr", lr) < 0:
            raise ValueError(f"lr must not be negative, got {lr}")

        states = [{name: h._spread(self._grown_state(h, name, rule)) for name in STATES[kind]} for h in holders]
        has_step = kind in ("adagrad", "adam") or rule.seed != NO_SEED
        step = self._steps_so_far(rule, table) if has_step else None
        _warn_if_tied(holders)

        for holder, own in zip(holders, states, strict=True):
            stale = [name for name in STATE_NAMES if name in holder._buffers]
            for name in ("adagrad_sum", *stale, *own):
                holder.register_buffer(name, own.get(name))
            holder._was_sharded = False
            holder.weight.requires_grad_(False).grad = None
        if has_step or "step" in self._buffers:
            self.register_buffer("step", step)
        lr = lr.detach() if isinstance(lr, Tensor) else table.new_full((), lr, dtype=statistics_dtype(table))
        self.register_buffer("lr", lr, persistent=False)
        self.register_buffer("_updates", table.new_zeros((), dtype=torch.int64), persistent=False)
        # It needs a gradient in the tables' place. As a parameter, it follows the module's moves and is frozen with it.
        self._anchor, self._rule = torch.nn.Parameter(table.new_empty(0)), tuple(rule)
        return self

    def requires_grad_(self: Self, requires_grad: bool = True) -> Self:
        """After `fuse_optimizer`, this stops or resumes the updates, and the tables still get no gradient."""
        super().requires_grad_(requires_grad)
        for holder in self._holders() if self._rule is not None else ():
            if (table := holder._parameters.get("weight")) is not None:
                table.requires_grad_(False)
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.pop(f"{prefix}_anchor", None)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        anchor = {} if self._rule is None else {f"{prefix}_anchor": self._anchor}
        super()._load_from_state_dict(state_dict | anchor, prefix, *rest)
