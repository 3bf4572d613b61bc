"""The package as a whole: its layers, its public names, its manual, and its installation."""

import ast
import graphlib
import importlib
import inspect
import os
import pkgutil
import re
import shutil
import subprocess
import sys

import pytest
import torch
from expecttest import assert_expected_inline
from helpers import ROOT, examples_of

import torch_fused_losses as tfl

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]

# A part may import those on later lines, and no other.
LAYERS = [
    {"__init__"},
    {"_fuse"},
    {"compat", "compiler"},
    {"nn"},
    {"_deferred"},
    {"functional", "_chains"},
    {"support", "divergence", "sharded_bags"},
    {"fp8", "vocab_parallel", "ranking", "embedding_bag", "softmax"},
    {"linear"},
    {"token_stats"},
    {"cross_entropy"},
    {"common"},
    {"_runtime"},
]


def imports_of(path):
    """The package's own modules, as paths."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            names = [alias.name for alias in node.names] + [getattr(node, "module", None) or ""]
            assert not any(name.startswith("torch_fused_losses") for name in names), f"{path}: import relatively"
        if isinstance(node, ast.ImportFrom) and node.level:
            parent = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for alias in node.names:
                places = parent / alias.name, parent
                choices = (place / "__init__.py" if place.is_dir() else place.with_suffix(".py") for place in places)
                yield next(choice for choice in choices if choice.exists())


def test_imports_run_one_way():
    package = ROOT / "torch_fused_losses"
    graph = {path: set(imports_of(path)) - {path} for path in package.rglob("*.py")}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle

    def part(path):
        folder, *inside = path.relative_to(package).parts
        return (inside[0] if folder == "_ops" else folder).removesuffix(".py")

    depth = {name: number for number, layer in enumerate(LAYERS) for name in layer}
    pairs = {(part(path), part(other)) for path, others in graph.items() for other in others}
    assert {(user, used) for user, used in pairs if user != used and depth[user] >= depth[used]} == set()
    passes = {path for path in graph if {"kernels", "fallback"} & set(path.with_suffix("").parts)}
    assert [path for path, others in graph.items() if others & passes and "_ops" not in path.parts] == []


def _signature(value):
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def test_the_public_interface():
    """Released programs rely on each line: one may gain arguments with defaults, and none may go."""
    lines = []
    for found in pkgutil.walk_packages(tfl.__path__, "torch_fused_losses."):
        if "._" not in found.name:
            module = importlib.import_module(found.name)
            for name in (name for name in module.__all__ if callable(getattr(module, name))):
                value, title = getattr(module, name), f"{found.name.partition('.')[2]}.{name}"
                lines.append(title + _signature(value))
                own = [
                    kind for kind in getattr(value, "__mro__", ()) if kind is value or "nn._fused" in kind.__module__
                ]
                methods = [method for kind in own for method in vars(kind).items()]
                lines += [f"  .{k}{_signature(v)}" for k, v in methods if inspect.isfunction(v) and k[0] != "_"]
    assert_expected_inline(
        "\n".join(lines),
        """\
compat.biggraph.LogisticLossFunction(**unused)
compat.biggraph.RankingLossFunction(*, margin, **unused)
compat.biggraph.SoftmaxLossFunction(**unused)
compat.biggraph.register()
compat.deepspeed.SoftmaxOp(config)
  .softmax_fallback(self, attn_scores, attn_mask, alibi, triangular, recompute, local_attention, window_size, async_op, layer_scale, head_offset, mp_size)
  .forward(self, attn_scores, attn_mask, alibi, triangular, recompute, local_attention, window_size, async_op, layer_scale, head_offset)
compat.deepspeed.softmax_bf16(attn_scores, attn_mask, alibi, triangular, recompute, local_attention, window_size, async_op, layer_scale, head_offset, mp_size)
compat.deepspeed.softmax_fp16(attn_scores, attn_mask, alibi, triangular, recompute, local_attention, window_size, async_op, layer_scale, head_offset, mp_size)
compat.deepspeed.softmax_fp32(attn_scores, attn_mask, alibi, triangular, recompute, local_attention, window_size, async_op, layer_scale, head_offset, mp_size)
compat.megatron.fused_vocab_parallel_cross_entropy(vocab_parallel_logits, target, tp_group, batch_invariant_tp_shards=None)
compat.megatron.vocab_parallel_cross_entropy(vocab_parallel_logits, target, label_smoothing=0.0, tp_group=None, batch_invariant_tp_shards=None)
compat.paddle.ParallelCrossEntropy(mp_group=None, name=None, ignore_index=-100)
  .forward(self, input, label)
compat.paddle._c_softmax_with_cross_entropy(logits, label, group=None, return_softmax=False, ignore_index=-100)
compat.torchrec.EmbeddingBagCollection(tables, is_weighted=False, device=None)
  .embedding_bag_configs(self)
  .is_weighted(self)
  .reset_parameters(self)
  .forward(self, features)
  .fuse_optimizer(self, kind, lr, eps=None, *, betas=(0.9, 0.999), weight_decay=0.0, stochastic_rounding=False, seed=0)
  .requires_grad_(self, requires_grad=True)
compat.transformer_engine.parallel_cross_entropy(inp, target, label_smoothing=0.0, reduce_loss=False, dist_process_group=None, ignore_idx=-100, is_cg_capturable=False, *, overwrite_input=False, return_argmax=False, _input=None)
compat.trl.disable()
compat.trl.enable(*, workspace_bytes=1073741824)
compiler.Explanation(findings, graph_breaks)
compiler.Finding(location, pattern, op, reason, remedy, dropped_logits)
compiler.explain(fn, /, *args, **kwargs)
functional.TokenStats(log_prob, lse, entropy, argmax)
functional.cross_entropy(input, target, weight=None, *, dim=1, overwrite_input=False, reduction='mean', label_smoothing=0.0, sample_weight=None, z_loss=0.0, normalizer=None, ignore_index=-100, logit_scale=1.0, softcap=None, temperature=1.0, vocab_size=None, group=None, vocab_start=None)
functional.embedding_bag(input, weight, offsets=None, max_norm=None, norm_type=2, scale_grad_by_freq=False, mode='mean', sparse=False, per_sample_weights=None, include_last_offset=False, padding_idx=None)
functional.linear_cross_entropy(input, linear_weight, target, *, linear_bias=None, weight=None, workspace_bytes=1073741824, precision='exact', reduction='mean', label_smoothing=0.0, sample_weight=None, z_loss=0.0, normalizer=None, ignore_index=-100, logit_scale=1.0, softcap=None, temperature=1.0, vocab_size=None, group=None, vocab_start=None, options=None)
functional.linear_cross_entropy_with_stats(input, linear_weight, target, *, linear_bias=None, weight=None, entropy=False, argmax=False, workspace_bytes=1073741824, precision='exact', reduction='mean', label_smoothing=0.0, sample_weight=None, z_loss=0.0, normalizer=None, ignore_index=-100, logit_scale=1.0, softcap=None, temperature=1.0, vocab_size=None, group=None, vocab_start=None)
functional.linear_divergence(input, linear_weight, teacher_input, teacher_weight, *, beta=0.0, mask=None, temperature=1.0, linear_bias=None, logit_scale=1.0, softcap=None, teacher_bias=None, teacher_logit_scale=1.0, teacher_softcap=None, reduction='mean', sample_weight=None, normalizer=None, vocab_size=None, workspace_bytes=1073741824, group=None, vocab_start=None)
functional.linear_token_stats(input, linear_weight, index, *, linear_bias=None, entropy=False, argmax=False, support=None, workspace_bytes=1073741824, ignore_index=-100, logit_scale=1.0, softcap=None, temperature=1.0, vocab_size=None, group=None, vocab_start=None)
functional.log_softmax(input, dim=-1, *, dtype=None)
functional.logistic_loss(pos_scores, neg_scores, weight=None, *, reduction='sum')
functional.ranking_loss(pos_scores, neg_scores, weight=None, *, margin, reduction='sum')
functional.sampled_softmax_loss(query, positive, negatives, weight=None, *, positive_log_q=None, negative_log_q=None, positive_ids=None, negative_ids=None, logit_scale=1.0, reduction='mean', workspace_bytes=1073741824)
functional.softmax(input, dim=-1, *, dtype=None, scale=1.0, mask=None, bias=None, causal=False, window=None, query_offset=0)
functional.softmax_loss(pos_scores, neg_scores, weight=None, *, reduction='sum')
functional.token_stats(logits, index, *, entropy=False, argmax=False, support=None, ignore_index=-100, logit_scale=1.0, softcap=None, temperature=1.0, vocab_size=None, group=None, vocab_start=None)
nn.CrossEntropyLoss(weight=None, *, dim=1, overwrite_input=False, reduction='mean', label_smoothing=0.0, z_loss=0.0, ignore_index=-100, logit_scale=1.0, softcap=None, temperature=1.0, vocab_size=None, group=None, vocab_start=None)
  .forward(self, input, target, *, sample_weight=None, normalizer=None, temperature=None)
nn.EmbeddingBag(*args, **kwargs)
  .forward(self, input, offsets=None, per_sample_weights=None)
  .fuse_optimizer(self, kind, lr, eps=None, *, betas=(0.9, 0.999), weight_decay=0.0, stochastic_rounding=False, seed=0)
  .requires_grad_(self, requires_grad=True)
nn.EmbeddingBagCollection(tables, *, mode='sum', features=None, mesh=None, sharding=None, capacity=None, device=None, dtype=None)
  .reset_parameters(self)
  .forward(self, values, lengths, per_sample_weights=None)
  .extra_repr(self)
  .fuse_optimizer(self, kind, lr, eps=None, *, betas=(0.9, 0.999), weight_decay=0.0, stochastic_rounding=False, seed=0)
  .requires_grad_(self, requires_grad=True)
nn.LinearHead(in_features, out_features, bias=True, device=None, dtype=None, *, precision='exact')
  .extra_repr(self)
  .forward(self, input, *, target=None, **loss_options)
nn.VocabParallel(*, input_layouts=None)""",
    )
    assert set(tfl.__all__) == {*tfl.functional.__all__, "compat", "explain", "fuse", "nn", "unfuse"}
    assert [_signature(tfl.fuse), _signature(tfl.unfuse)] == [
        "(model, *, head=None, workspace_bytes=1073741824, always=False, precision='exact')",
        "(model)",
    ]
    ops = {name for name in torch._C._dispatch_get_all_op_names() if re.match("fused_losses::[^_]", name)}
    names = {*tfl.functional.__all__, "embedding_bag_collection"} - {"TokenStats"}
    assert ops == {f"fused_losses::{name}" for name in names}


def test_what_modules_store():
    modules = [
        tfl.nn.LinearHead(2, 3),
        tfl.nn.CrossEntropyLoss(torch.ones(3), logit_scale=torch.tensor(2.0)),
        *(tfl.nn.EmbeddingBag(3, 2).fuse_optimizer(kind, 0.1) for kind in ("sgd", "rowwise_adagrad", "adagrad")),
        tfl.nn.EmbeddingBagCollection({"a": (3, 2)}).fuse_optimizer("adam", 0.1),
    ]
    assert [{name: tuple(value.shape) for name, value in module.state_dict().items()} for module in modules] == [
        {"weight": (3, 2), "bias": (3,)},
        {"weight": (3,), "logit_scale": ()},
        {"weight": (3, 2)},
        {"weight": (3, 2), "adagrad_sum": (3,)},
        {"weight": (3, 2), "sum": (3, 2), "step": ()},
        {"step": ()} | {f"embedding_bags.a.{name}": (3, 2) for name in ("weight", "exp_avg", "exp_avg_sq")},
    ]


# The pages whose examples need more than running, and the tests that give it.
RUN_ELSEWHERE = {
    "compiler": "test_commands",
    "post-training": "token_stats/test_recipes",
    "sharding": "vocab_parallel/test_dtensor",
    "sharded-tables": "sharded_bags/test_sharded_training",
    "migration": "compat/test_biggraph",
}


@pytest.mark.parametrize("page", [page for page in PAGES if examples_of(page)], ids=lambda page: page.stem)
def test_the_examples_of_each_page_run(page):
    if page.stem in RUN_ELSEWHERE:
        assert f'examples_of("docs/{page.name}")' in (ROOT / f"tests/{RUN_ELSEWHERE[page.stem]}.py").read_text()
        return
    names = {"torch": torch, "model": torch.nn.Linear(2, 2)}
    for example in examples_of(page):
        exec(example, names)
    assert names["loss"].isfinite()


def test_the_imports_that_the_migration_guide_suggests():
    lines, names = re.findall(r"^\+(from .*)", (ROOT / "docs/migration.md").read_text(), re.MULTILINE), {}
    exec("\n".join(lines), names)
    assert len(lines) == 5 and all(callable(names[line.split()[-1]]) for line in lines)


def test_no_example_hides_from_the_tests_and_no_link_is_broken():
    for page in PAGES:
        text = page.read_text()
        assert set(re.findall(r"^```(\w+)", text, re.MULTILINE)) <= {"python", "sh", "text", "diff"}, page
        prose = re.sub(r"^```.*?^```", "", text, flags=re.MULTILINE | re.DOTALL)  # code such as a[0](b) is no link
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], page


WITHOUT_IMPORT = """
import sys, torch, torch.nn.functional as F
def model(x):
    logits = x @ x.T
    return F.cross_entropy(logits, torch.tensor([0, 1])), logits
assert "torch_fused_losses" not in sys.modules
for backend, drops in (("fused_losses", False), ("fused_losses_drop_logits", True)):
    loss, logits = torch.compile(model, backend=backend)(torch.zeros(2, 2, requires_grad=True))
    assert (round(loss.item(), 4), logits is None) == (0.6931, drops)
"""


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_runs_the_readme(tmp_path, origin):
    def run(*command, **options):
        return subprocess.run(command, cwd=tmp_path, check=True, text=True, **options).stdout

    source, site, pip = tmp_path / "source", tmp_path / "site", (sys.executable, "-m", "pip", "--quiet")
    shutil.copytree(ROOT / "torch_fused_losses", source / "torch_fused_losses")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, source)
    offline = "--no-deps", "--no-index", "--no-build-isolation"
    if origin == "wheel":
        run(*pip, "wheel", *offline, source)
        requirement, start = next(tmp_path.glob("*.whl")), WITHOUT_IMPORT
    else:
        for command in ("init -q", "add .", "-c user.name=test -c user.email=test@localhost commit -qm test"):
            run("git", "-C", source, *command.split())
        requirement, start = f"git+{source.as_uri()}", "import torch\nmodel = torch.nn.Linear(2, 2)"
    run(*pip, "install", *offline, "--target", site, requirement)
    assert "fused_losses_drop_logits" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
    script = "\n".join([start, *examples_of("README.md"), "print(tfl.__file__, loss.isfinite().item())"])
    output = run(sys.executable, "-c", script, env=os.environ | {"PYTHONPATH": str(site)}, stdout=subprocess.PIPE)
    assert output == f"{site / 'torch_fused_losses' / '__init__.py'} True\n"
