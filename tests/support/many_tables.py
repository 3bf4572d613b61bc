"""Collections of tables, their batches, and their reference: PyTorch's own bags and optimizers in float64."""

import torch
import torch.nn.functional as F
from reference import assert_as_accurate, relative_error

import torch_fused_losses as tfl

TABLES = {"users": (11, 20), "items": (40, 8), "words": (5, 72)}
FEATURES = {"seen": "items", "user": "users", "query": "words", "bought": "items"}
LR, EPS, BETAS = 0.25, 1e-3, (0.8, 0.95)  # each is large enough to show


def collection(device, tables=TABLES, features=FEATURES, **options):
    features = features if tables is TABLES or features is not FEATURES else None
    return tfl.nn.EmbeddingBagCollection(tables, features=features, device=device, **options)


def holders(module):
    """By name. One table is a collection of one."""
    return dict(module.embedding_bags._modules) if hasattr(module, "embedding_bags") else {"only": module}


def features_of(module):
    return list(module.features.values()) if hasattr(module, "embedding_bags") else ["only"]


def batch(module, size=5, longest=4, weighted=False, padding=0, ids=torch.int64, lengths=None):
    """The padding is no row of any table."""
    tables = [holders(module)[name].weight for name in features_of(module)]
    lengths = torch.randint(longest + 1, (len(tables), size)) if lengths is None else torch.as_tensor(lengths)
    values = [torch.randint(max(len(table), 1), (int(row.sum()),)) for table, row in zip(tables, lengths, strict=True)]
    values = torch.cat([*values, torch.full((padding,), -7)])
    made = {"values": values.to(tables[0].device, ids), "lengths": lengths.to(tables[0].device, ids)}
    if weighted:
        made["per_sample_weights"] = torch.randn(len(values)).to(tables[0]).requires_grad_()
    return made


def upstream_for(module, made):
    tables = [holders(module)[name].weight.detach() for name in features_of(module)]
    return torch.randn(made["lengths"].shape[1], sum(table.shape[1] for table in tables)).to(tables[0])


def look_up(call, values, lengths, per_sample_weights=None):
    """One table takes offsets."""
    if hasattr(call, "embedding_bags") or not isinstance(call, torch.nn.Module):
        return call(values, lengths, per_sample_weights)
    return call(values, lengths[0].cumsum(0) - lengths[0], per_sample_weights)


def formula(module, tables, values, lengths, per_sample_weights=None, sparse=False):
    """PyTorch's bags on these `tables`, one call for each feature."""
    pooled, start = [], 0
    for name, row in zip(features_of(module), lengths.long(), strict=True):
        own = slice(start, start := start + int(row.sum()))
        weights = None if per_sample_weights is None else per_sample_weights[own]
        options = {"mode": holders(module)[name].mode, "per_sample_weights": weights, "sparse": sparse}
        pooled.append(F.embedding_bag(values[own].long(), tables[name], row.cumsum(0) - row, **options))
    return torch.cat(pooled, 1)


def _wide(value, dtype=torch.float64):
    return value.detach().to("cpu", dtype).requires_grad_() if value.is_floating_point() else value.cpu()


def _results(output, learned, upstream):
    gradients = torch.autograd.grad(output, [*learned.values()], upstream.to(output), materialize_grads=True)
    return {"output": output.detach(), **dict(zip(learned, gradients, strict=True))}


def _unread_rows(module, made, table):
    counts = made["lengths"].sum(1).tolist()
    is_unread = torch.ones(len(holders(module)[table].weight), dtype=torch.bool)
    for name, ids in zip(features_of(module), made["values"][: sum(counts)].cpu().split(counts), strict=True):
        if name == table:
            is_unread[ids] = False
    return is_unread


def assert_matches(module, made, call=None, upstream=None):
    """The result and each gradient, within twice the error of PyTorch's bags in float32 or a few roundings."""
    tables = {name: holder.weight for name, holder in holders(module).items()}
    upstream = upstream_for(module, made) if upstream is None else upstream
    learned = {name: value for name, value in (tables | made).items() if value.requires_grad}

    def pytorchs(dtype):
        own, given = ({name: _wide(value, dtype) for name, value in each.items()} for each in (tables, made))
        return _results(formula(module, own, **given), {name: (own | given)[name] for name in learned}, upstream)

    found = _results(look_up(module if call is None else call, **made), learned, upstream)
    eager, exact = pytorchs(torch.promote_types(upstream.dtype, torch.float32)), pytorchs(torch.float64)
    for name, value in found.items():
        assert value.dtype == learned.get(name, upstream).dtype, name
        assert_as_accurate(name, value.cpu(), eager[name], exact[name], value.dtype)
        is_zero = _unread_rows(module, made, name) if name in tables else exact[name] == 0  # a sum may cancel by chance
        assert not value.cpu()[is_zero].any(), name
    return found


def _assert_near(name, ours, exact):
    """A state is a sum of squares of sums, so it gets more roundings than one result does."""
    assert ours.shape == exact.shape, name
    assert (
        relative_error(ours.detach().cpu(), exact.detach())
        <= torch.finfo(ours.dtype).eps * {2: 1, 4: 32, 8: 128}[ours.itemsize]
    ), name


class RowwiseAdagrad(torch.optim.Optimizer):
    """PyTorch has none."""

    def __init__(self, tables, lr, eps):
        super().__init__(tables, {"lr": lr, "eps": eps})

    def step(self):
        (group,) = self.param_groups
        for table in (table for table in group["params"] if table.grad is not None):
            gradient, state = table.grad.to_dense(), self.state[table]
            state["adagrad_sum"] = state.get("adagrad_sum", 0) + gradient.square().mean(1)
            table -= group["lr"] * gradient / (state["adagrad_sum"].sqrt()[:, None] + group["eps"])


OPTIMIZERS = {
    "sgd": lambda tables: torch.optim.SGD(tables, LR),
    "rowwise_adagrad": lambda tables: RowwiseAdagrad(tables, LR, EPS),
    "adagrad": lambda tables: torch.optim.Adagrad(tables, LR, eps=EPS),
    "adam": lambda tables: torch.optim.SparseAdam(tables, LR, BETAS, EPS),
}


class Training:
    """Fuses a module's optimizer, and holds each of its steps to PyTorch's."""

    def __init__(self, module, kind, weight_decay=0.0, **options):
        self.module = module.fuse_optimizer(kind, LR, EPS, betas=BETAS, weight_decay=weight_decay, **options)
        self.tables = {name: _wide(holder.weight) for name, holder in holders(module).items()}
        self.optimizer, self.decay = OPTIMIZERS[kind]([*self.tables.values()]), weight_decay

    @torch.no_grad()
    def _step(self, lr):
        """Returns the rows that were looked up. Decay follows its formula, since no sparse optimizer has it."""
        touched = {}
        for name, table in self.tables.items():
            touched[name] = torch.zeros(len(table), dtype=torch.bool)
            if table.grad is not None:
                touched[name][table.grad.coalesce().indices()[0]] = True
            table[touched[name]] *= 1 - lr * self.decay
        self.optimizer.param_groups[0]["lr"] = lr
        with torch.sparse.check_sparse_tensor_invariants():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return touched

    def assert_step(self, made, call=None):
        """From the module's own tables, so that 16-bit ones do not drift. Other rows must keep their bits."""
        module, wide = self.module, {name: _wide(value) for name, value in made.items()}
        before = {name: holder.weight.detach().cpu().clone() for name, holder in holders(module).items()}
        for name, table in self.tables.items():
            table.detach().copy_(before[name])
        upstream = upstream_for(module, made)
        torch.compiler.cudagraph_mark_step_begin()
        output, exact = (
            look_up(module if call is None else call, **made),
            formula(module, self.tables, **wide, sparse=True),
        )
        _assert_near("output", output, exact)
        output.backward(upstream)
        exact.backward(upstream.cpu().double())
        if (weights := made.get("per_sample_weights")) is not None:
            _assert_near("per_sample_weights", weights.grad, wide["per_sample_weights"].grad)
        touched = self._step(module.lr.item())
        for name, holder in holders(module).items():
            ours, table = holder.weight.detach().cpu(), self.tables[name]
            # Near a gradient of zero, a step that is divided by its size magnifies float32's error by LR / EPS.
            slack = {} if ours.itemsize == 8 else {"atol": 2e-4, "rtol": 2 * torch.finfo(ours.dtype).eps}
            torch.testing.assert_close(ours.double(), table.detach(), **slack)
            assert torch.equal(ours[~touched[name]], before[name][~touched[name]]) and holder.weight.grad is None
            for key, state in self.optimizer.state[table].items():
                if key not in ("step", "momentum_buffer"):
                    _assert_near(key, getattr(holder, key), state)
        module.lr.mul_(0.5)

    def assert_steps(self, steps=3, call=None, **options):
        for _ in range(steps):
            self.assert_step(batch(self.module, **options), call)
