"""Running a program through a backend, and comparing it with the same program run eagerly."""

import re
from dataclasses import dataclass, field

import torch
import torch.nn.functional as F
from fusing import V
from reference import assert_as_accurate, results
from torch._dynamo.backends.common import aot_autograd
from torch.fx.node import map_arg
from torch.overrides import TorchFunctionMode

KEEP, DROP = "fused_losses", "fused_losses_drop_logits"
_CASTS = {getattr(torch.Tensor, name) for name in ("to", "type", "float", "half", "bfloat16")}


class InFloat64(TorchFunctionMode):
    """Turns a program's casts into casts to float64, which makes the program its own reference."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return args[0].double() if function in _CASTS and result.is_floating_point() else result


@dataclass
class Graphs:
    """What the backends handed to Inductor."""

    modules: list = field(default_factory=list)

    def nodes(self):
        graphs = (inner.graph for module in self.modules for inner in module.modules() if hasattr(inner, "graph"))
        return [node for graph in graphs for node in graph.nodes]

    def ops(self):
        names = [node.target.__name__ for node in self.nodes() if str(node.target).startswith("fused_losses.")]
        return [name.replace("_cross_entropy_for_inductor", "cross_entropy") for name in names]

    def code(self):
        """The last graph, without its inputs' lines."""
        lines = [line.split(";")[0].strip() for line in self.modules[-1].code.strip().splitlines()[1:]]
        text = "\n".join(line for line in lines if line and not re.fullmatch(r"\w+ = L_\w+", line))
        text = text.replace("torch.amp.autocast_mode.", "").replace(" = ", "=")
        return re.sub(r"^(\w+)=", r"\1 = ", re.sub(r"\bl_(\w+?)_\b", r"\1", text), flags=re.MULTILINE)

    def ending(self):
        """The last graph from the fused op on, with each tensor as its shape: names change with Transformers."""

        def shape(node):
            value = node.meta.get("example_value")
            return tuple(value.shape) if torch.is_tensor(value) else getattr(node.target, "__name__", node.target)

        nodes = list(self.modules[-1].graph.nodes)
        op = next(node for node in nodes if str(node.target).startswith("fused_losses."))
        arguments, options, (outputs,) = map_arg((op.args, op.kwargs, nodes[-1].args), shape)
        return f"{op.target.__name__}{arguments} {dict(options)}\nreturn {outputs}"


class Noting:
    """A backend that is none of ours, and notes what each graph holds that is as wide as the logits."""

    def __init__(self):
        self.graphs = []

    def __call__(self, module, inputs):
        def note(graph, _):
            values = [node.meta.get("val") for node in graph.graph.nodes if node.op == "call_function"]
            self.graphs.append([v.shape for v in values if torch.is_tensor(v) and v.dim() > 1 and v.shape[-1] == V])
            return graph.forward

        return aot_autograd(fw_compiler=note)(module, inputs)


def within_ours(event):
    return event is not None and (event.name.startswith("fused_losses::") or within_ours(event.cpu_parent))


def tensors(device="cpu", dtype=torch.float32, rows=(3, 7), hidden=16, classes=29):
    y = torch.randint(classes, rows)
    made = {
        "x": torch.randn(*rows, hidden),
        "w": torch.randn(classes, hidden) * 2 / hidden**0.5,
        "b": torch.randn(classes),
    }
    made = {name: value.to(device, dtype).requires_grad_() for name, value in made.items()}
    return made | {"y": y.masked_fill(torch.rand(rows) < 0.25, -100).to(device), "ids": y.to(device)}


def loss_only(x, w, y):
    return F.cross_entropy(F.linear(x, w).float().flatten(0, 1), y.flatten())


def used_by(program, made):
    names = program.__code__.co_varnames[: program.__code__.co_argcount]
    return {name: made[name] for name in names}


def assert_same_meaning(program, made, compiled=None, precision=None):
    """The same shape and dtype as eager, and the value and every gradient as close to float64 as eager's are."""
    made = used_by(program, made)
    compiled = compiled or torch.compile(program, backend=KEEP, fullgraph=True)
    # 16-bit values, so that the upstream gradient is the same in each dtype.
    upstream = torch.randn_like(results(program, made)["output"]).bfloat16()
    ours, eager = results(compiled, made, upstream), results(program, made, upstream)
    with InFloat64():
        exact = results(program, made, upstream, torch.float64)
    for name in exact:
        assert ours[name].dtype == eager[name].dtype, name
        assert_as_accurate(name, ours[name], eager[name], exact[name], precision or next(iter(made.values())).dtype)
