"""`compat.torchrec` on stand-ins for torchrec's classes, and beside torchrec itself where that is installed."""

import sys
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from capture import host_never_waits
from expecttest import assert_expected_inline
from helpers import each_mode, messages_of, traced
from reference import assert_as_accurate

from torch_fused_losses.compat.torchrec import EmbeddingBagCollection

# Rows, width, features. "user" reads two tables, and the last table has no feature but its name.
TABLES = {"t0": (11, 4, ["user", "item"]), "t1": (13, 3, ["tag", "user"]), "age": (9, 8, [])}
KEYS = ["user@t0", "item", "tag", "user@t1", "age"]
ORDERS = {
    "as read": ["user", "item", "tag", "age"],
    "shuffled, with one more": ["age", "unread", "tag", "item", "user"],
}


@dataclass
class Jagged:
    names: list
    ids: torch.Tensor
    counts: torch.Tensor
    factors: torch.Tensor | None = None

    def keys(self):
        return self.names

    def values(self):
        return self.ids

    def lengths(self):
        return self.counts

    def weights(self):
        return self.factors


def configs(kind=SimpleNamespace, means=(), pooling=str, tables=TABLES, **others):
    return [
        kind(
            name=name,
            num_embeddings=rows,
            embedding_dim=width,
            feature_names=list(features),
            pooling=pooling("MEAN" if name in means else "SUM"),
            **others,
        )
        for name, (rows, width, features) in tables.items()
    ]


def jagged(keys, batch=6, device="cpu"):
    lengths = torch.randint(4, (len(keys) * batch,), dtype=torch.int32)
    ids = torch.randint(9, (int(lengths.sum()),))
    return Jagged(keys, ids.to(device), lengths.to(device), torch.randn(len(ids)).to(device).requires_grad_())


def pytorchs_bags(module, given, dtype):
    """The result, and the tensors that get gradients."""
    tables = {
        name: bag.weight.detach().to("cpu", dtype, copy=True).requires_grad_()
        for name, bag in module.embedding_bags.items()
    }
    factors, lengths = (
        given.factors.detach().to("cpu", dtype, copy=True).requires_grad_(),
        given.counts.cpu().view(len(given.names), -1).long(),
    )
    ids, weights = (
        dict(zip(given.names, each.split(lengths.sum(1).tolist()), strict=True)) for each in (given.ids.cpu(), factors)
    )
    pooled = []
    for config in module.embedding_bag_configs():
        for feature in config.feature_names:
            own = lengths[given.names.index(feature)]
            options = {
                "mode": config.pooling.lower(),
                "per_sample_weights": weights[feature] if module.is_weighted() else None,
            }
            pooled.append(F.embedding_bag(ids[feature], tables[config.name], own.cumsum(0) - own, **options))
    return torch.cat(pooled, 1), [*tables.values(), *[factors][: module.is_weighted()]]


def assert_matches_pytorch(module, given, compiled=False):
    output = traced(lambda given: module(given).values(), compiled)(given)
    upstream = torch.randn(output.shape)
    found = [(output, [*module.parameters(), *[given.factors][: module.is_weighted()]])]
    found += [pytorchs_bags(module, given, dtype) for dtype in (torch.float32, torch.float64)]
    found = [(result, *torch.autograd.grad(result, leaves, upstream.to(result))) for result, leaves in found]
    for number, (ours, eager, exact) in enumerate(zip(*found, strict=True)):
        assert_as_accurate(str(number), ours.detach().cpu(), eager.detach(), exact.detach(), torch.float32)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("is_weighted", [False, True], ids=["means", "weighted"])
def test_results_and_gradients(device, order, is_weighted):
    module = EmbeddingBagCollection(configs(means=() if is_weighted else ["t1"]), is_weighted, device)
    assert_matches_pytorch(module, jagged(ORDERS[order], device=device))


def test_a_table_called_alone_takes_a_last_offset():
    table = EmbeddingBagCollection(configs()).embedding_bags["t0"]
    assert torch.equal(table(torch.tensor([3, 5]), torch.tensor([0, 1, 2])), table.weight[[3, 5]])


@each_mode
def test_keys_in_the_tables_order_and_in_another(compiled):
    module = EmbeddingBagCollection(configs(tables={"t0": TABLES["t0"]}), is_weighted=True)
    for keys in (["user", "item"], ["item", "user"]):
        assert_matches_pytorch(module, jagged(keys), compiled)


def test_a_batch_without_ids():
    nothing = Jagged(ORDERS["as read"], torch.zeros(0, dtype=torch.int64), torch.zeros(8, dtype=torch.int32))
    assert torch.equal(EmbeddingBagCollection(configs())(nothing).values(), torch.zeros(2, 22))


def test_what_users_index(monkeypatch):
    monkeypatch.delitem(sys.modules, "torchrec.sparse.jagged_tensor", raising=False)
    pooled = EmbeddingBagCollection(configs(data_type="FP16"))(jagged(ORDERS["as read"]))
    assert (pooled.keys(), pooled.key_dim(), pooled.values().dtype) == (KEYS, 1, torch.float32)
    assert (pooled.length_per_key(), pooled.offset_per_key()) == ([4, 4, 3, 3, 8], [0, 4, 8, 11, 14, 22])
    assert torch.equal(pooled["user@t1"], pooled.values()[:, 11:14]) and list(pooled.to_dict()) == KEYS
    assert all(torch.equal(pooled[key], part) for key, part in pooled.to_dict().items())


def test_the_tables_start_as_their_configs_say():
    default = EmbeddingBagCollection(configs(tables={"t": (400, 16, [])})).embedding_bags["t"].weight
    assert 0.049 < default.max() <= 0.05 and -0.05 <= default.min() < -0.049
    module = EmbeddingBagCollection(configs(init_fn=torch.nn.init.ones_), device=torch.device("meta"))
    module.to_empty(device="cpu").reset_parameters()
    assert module.device.type == "cpu" and all((table == 1).all() for table in module.parameters())


def test_a_fused_optimizer():
    module, given = EmbeddingBagCollection(configs()), jagged(ORDERS["shuffled, with one more"])
    expected, tables = pytorchs_bags(module, given, torch.float64)
    expected.square().sum().backward()
    module.fuse_optimizer("sgd", 0.1)(given).values().square().sum().backward()
    for bag, table in zip(module.embedding_bags.values(), tables, strict=True):
        torch.testing.assert_close(bag.weight, (table - 0.1 * table.grad).float())


def test_errors():
    module, keys = EmbeddingBagCollection(configs(), is_weighted=True), ORDERS["shuffled, with one more"]
    ids, ones, weights = torch.zeros(5, dtype=torch.int64), torch.ones(5, dtype=torch.int64), torch.ones(5)
    calls = [
        lambda: EmbeddingBagCollection(configs() * 2),
        lambda: EmbeddingBagCollection(configs(tables={"t": (3, 3, ["a", "a"])})),
        lambda: EmbeddingBagCollection(configs(data_type="INT8")),
        lambda: EmbeddingBagCollection(configs(tables={"t": (3, 3, [])}, pooling=lambda _: "NONE")),
        lambda: module({"user": ids}),
        lambda: module(Jagged(["user"], ids, ones, weights)),
        lambda: module(Jagged(keys, ids, ones[:4], weights)),
        lambda: module(Jagged(keys, ids, ones, weights[:4])),
        lambda: module(Jagged(keys, ids, torch.tensor([1, -1, 1, 1, 1]), weights)),
        lambda: module(Jagged(keys, ids, torch.tensor([1, 1, 1, 1, 2]), weights)),
        lambda: module(Jagged(keys, ids + 9, ones, weights)),
    ]
    assert_expected_inline(
        messages_of(calls, Exception),
        """\
ValueError: two tables are named 't0'
ValueError: a table must not name a feature twice, got ['a@t', 'a@t']
ValueError: the tables must share one data_type of FP32, FP16, BF16, got INT8: make a collection for each
ValueError: mode must be 'sum' or 'mean', or map each table's name to one of them, got {'t': 'none'}
TypeError: features must be a KeyedJaggedTensor, got dict
KeyError: "features has no key 'item', which a table reads"
ValueError: features has 4 lengths, which its 5 keys cannot share equally
ValueError: features has values of shape (5,), and weights of (4,)
RuntimeError: torch_fused_losses: lengths must not be negative, nor sum past the end of values
RuntimeError: torch_fused_losses: lengths must not be negative, nor sum past the end of values
RuntimeError: an id of feature 4 is not one of its table's 9 rows: got 9 at position 4""",
    )


@pytest.mark.gpu
def test_the_host_never_waits():
    module = EmbeddingBagCollection(configs(), is_weighted=True, device=torch.device("cuda"))
    given = jagged(ORDERS["shuffled, with one more"], device="cuda")
    module(given).values().sum().backward()
    with host_never_waits():
        module(given).values().sum().backward()
    assert given.factors.grad.any()


@pytest.fixture
def torchrec():
    return pytest.importorskip("torchrec")


def keyed(torchrec, given, **form):
    return torchrec.KeyedJaggedTensor(given.names, given.ids, given.factors, **form or {"lengths": given.counts})


@each_mode
@pytest.mark.parametrize(("is_weighted", "data_type"), [(False, "FP32"), (True, "FP32"), (False, "FP16")])
def test_beside_torchrec(torchrec, is_weighted, data_type, compiled):
    options = {"pooling": torchrec.PoolingType, "data_type": torchrec.DataType[data_type]}
    theirs, ours = (
        kind(configs(torchrec.EmbeddingBagConfig, () if is_weighted else ["t1"], **options), is_weighted)
        for kind in (torchrec.EmbeddingBagCollection, EmbeddingBagCollection)
    )
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    assert [(k, v.dtype) for k, v in ours.named_parameters()] == [(k, v.dtype) for k, v in theirs.named_parameters()]
    given, upstream = jagged(ORDERS["shuffled, with one more"]), torch.randn(6, 22)
    tolerance = {"rtol": 2e-3, "atol": 4e-3} if data_type == "FP16" else {}
    for form in ({}, {"offsets": F.pad(given.counts.cumsum(0), (1, 0))}):
        found, expected = (each(keyed(torchrec, given, **form)) for each in (traced(ours, compiled), theirs))
        assert type(found) is torchrec.KeyedTensor and found.keys() == expected.keys() == KEYS
        torch.testing.assert_close(found.to_dict(), expected.to_dict(), **tolerance)
        gradients = [
            torch.autograd.grad(pooled.values(), [*module.parameters(), *[given.factors][:is_weighted]], upstream)
            for pooled, module in ((found, ours), (expected, theirs))
        ]
        torch.testing.assert_close(*gradients, **tolerance)


def test_in_torchrecs_dlrm(torchrec):
    from torchrec.models.dlrm import DLRM

    tables = {"t0": (11, 8, ["user", "item"]), "t1": (9, 8, ["tag"])}
    theirs, ours = (
        DLRM(kind(configs(torchrec.EmbeddingBagConfig, pooling=torchrec.PoolingType, tables=tables)), 3, [8], [4, 1])
        for kind in (torchrec.EmbeddingBagCollection, EmbeddingBagCollection)
    )
    ours.load_state_dict(theirs.state_dict())
    batch = torch.randn(6, 3), keyed(torchrec, jagged(["user", "item", "tag"]))
    torch.testing.assert_close(traced(ours, True)(*batch), theirs(*batch))


def test_torchrecs_inputs_that_are_refused(torchrec):
    module = EmbeddingBagCollection(configs(tables={"t0": TABLES["t0"]}))
    given = Jagged(["user", "item"], torch.arange(3), torch.ones(3, dtype=torch.int64))
    with pytest.raises(NotImplementedError, match="a batch size for each key"):
        module(keyed(torchrec, given, lengths=given.counts, stride_per_key_per_rank=[[1], [2]]))
    with pytest.raises(RuntimeError, match="offsets must start at 0"):
        module(keyed(torchrec, given, offsets=torch.tensor([1, 2, 3])))
