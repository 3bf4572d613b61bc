"""What is measured, and the ratio to the floor that each case aims for."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from torch_fused_losses.functional._head import WORKSPACE_BYTES

PRECISIONS = ("tf32", "autocast")
ROWS = ("random", "peaked")  # peaked rows are like a trained model's, and let CCE skip tiles
CURVE = (64, 128, 256, 512, 1024)
# The target then holds each token's support, with the sampled id first. The second use also logs the entropy.
SUPPORT_USES, SUPPORT_SIZE = ("support", "support-entropy"), 64


@dataclass(frozen=True)
class Case:
    name: str
    tokens: int
    hidden: int | None  # None for cross entropy on logits
    classes: int
    target: float | None = None
    use: str = "mean"
    ignored: float = 0.0
    softcap: float | None = None
    dtype: torch.dtype = torch.bfloat16
    precision: str | None = None  # for float32 operands: one of `PRECISIONS`
    goal: str | None = None  # a target that is no ratio to the floor
    baseline: str | None = None  # the contender that speed and memory are compared with
    rows: str = "random"  # one of `ROWS`
    workspace_mib: int = WORKSPACE_BYTES // 2**20
    curve: tuple[int, ...] = ()  # further workspaces in MiB. With any, the peers race at all their settings too

    @property
    def title(self) -> str:
        return ", ".join(word for word in (self.name, self.rows, self.use) if word not in ("random", "mean"))

    @property
    def wants_statistics(self) -> bool:
        return self.use in STATISTICS_USES or self.has_support

    @property
    def has_support(self) -> bool:
        return self.use in SUPPORT_USES

    @property
    def has_entropy(self) -> bool:
        return self.use in ("entropy", "no-grad", "support-entropy")

    @property
    def is_frozen(self) -> bool:
        return self.use in ("frozen", "frozen-log-probs", "no-grad")

    @property
    def index_shape(self) -> tuple[int, ...]:
        if self.has_support:
            return self.tokens, SUPPORT_SIZE
        return (self.tokens, 32) if self.use == "top-32" else (self.tokens,)

    @property
    def workspace_bytes(self) -> int:
        return 2**27 if self.use == "128MiB" else self.workspace_mib * 2**20

    @property
    def bound_mib(self) -> float | None:
        """What our peak may be: the gradients, the workspace, 32 MiB, 256 bytes a token, and 80 an id of a support."""
        if self.hidden is None or self.dtype.itemsize != 2:
            return None
        trained_rows = self.tokens * (self.use != "no-grad") + self.classes * (not self.is_frozen)
        token_bytes = 256 + 80 * SUPPORT_SIZE * self.has_support
        return (2 * trained_rows * self.hidden + self.workspace_bytes + token_bytes * self.tokens) / 2**20 + 32


def sized(tokens: int, hidden: int | None, classes: int, **options: Any) -> Case:
    case = Case("", tokens, hidden, classes, **options)
    words = [
        "x".join(str(size) for size in (tokens, hidden, classes) if size),
        f"{case.ignored:.0%} ignored" if case.ignored else None,
        case.precision or (None if case.dtype == torch.bfloat16 else str(case.dtype).removeprefix("torch.")),
    ]
    return replace(case, name=", ".join(filter(None, words)))


LINEAR = [
    Case("llama3-8b", 16384, 4096, 128256, 1.04),
    Case("qwen3-0.6b", 16384, 1024, 151936, 1.10),
    Case("gemma2-2b", 8192, 2304, 256000, 1.12, softcap=30.0),
    Case("gpt2", 16384, 768, 50257, 1.20),
    Case("sft", 16384, 2048, 128256, 1.25, ignored=0.7),
]

# The target of each further use of the linear shapes, and its target on gpt2.
USES = {"128MiB": (1.60, 1.90), "per-token": (1.45, 1.60), "frozen": (1.15, 1.30)}
STATISTICS_USES = {
    "log-probs": USES["per-token"],
    "entropy": USES["per-token"],  # with the log-probs, and a gradient through both
    "top-32": USES["per-token"],
    "frozen-log-probs": USES["frozen"],
    "no-grad": (1.20, 1.35),  # log-probs and entropy
}

LOGITS = [
    sized(tokens, None, classes, target=target)
    for tokens, classes, target in [
        (8192, 128256, 1.06),
        (16384, 50257, 1.20),
        (16384, 32000, 1.08),
        (4096, 262144, 1.08),
        (262144, 1000, 1.25),
        (64, 262144, 2.0),
    ]
]


# Shapes that nothing was tuned for.
SWEEP = [
    *(sized(tokens, 4096, 128256) for tokens in (1, 128, 2048)),
    sized(131072, 1024, 32000),
    *(sized(16384, hidden, 32000) for hidden in (64, 512, 8192)),
    *(sized(65536, 1024, classes) for classes in (2, 1001, 5000)),
    sized(4096, 1024, 262143),
    sized(16384, 2048, 128256, ignored=0.95),
    *(sized(8192, 1024, 65536, dtype=dtype) for dtype in (torch.float16, torch.float32)),
    *(sized(8192, 1024, 65536, dtype=torch.float32, precision=precision) for precision in PRECISIONS),
    sized(1, None, 262144),
    *(sized(131072, None, classes) for classes in (2, 101, 601, 4097)),
    *(sized(8192, None, 50257, dtype=dtype) for dtype in (torch.float16, torch.float32)),
]

STEPS = [
    replace(LINEAR[1], name=name, use="step", target=None, ignored=ignored)
    for name, ignored in [("qwen3-0.6b", 0.0), ("qwen3-0.6b, 70% ignored", 0.7)]
]


def _curve(case: Case) -> Case:
    goal = "ahead of Liger and CCE at 256 MiB, and within 5% of the faster at 128"
    return replace(case, target=None, rows="peaked", curve=CURVE, goal=goal)


def _fitting(tokens: int, hidden: int, classes: int) -> Case:
    """Its logits fit the default workspace."""
    return sized(tokens, hidden, classes, baseline="compile", goal="less memory than compile, at most 2% more time")


MEMORY = [
    *map(_curve, LINEAR[:2]),
    replace(LINEAR[0], goal="in at most 2100 MiB"),
    replace(LINEAR[1], goal="in at most 1100 MiB"),
    _fitting(4096, 4096, 128256),
    _fitting(3072, 1024, 151936),
    _fitting(8192, 768, 50257),
    sized(3072, 4096, 128256, use="per-token", target=1.12),
    sized(8192, 1024, 65536, dtype=torch.float16, target=1.15),
    sized(16384, 1024, 151936, ignored=0.85),
]

# Shapes near those, which nothing was tuned for.
NEIGHBOURS = [
    _curve(sized(12000, 3584, 152064)),
    _curve(sized(20000, 1536, 100352)),
    _fitting(6000, 2048, 65536),
    sized(2500, 3584, 152064, use="per-token", target=1.12),
    sized(6000, 1536, 49152, dtype=torch.float16, target=1.15),
]


def _with_support(case: Case, use: str = "support", rows: str = "peaked") -> Case:
    """Peaked rows put a few classes in nearly every support. Random ones are the worst case for the cache."""
    goal = "5 times TRL's speed" if (case, use) == (LINEAR[1], "support") else None
    return replace(case, use=use, rows=rows, target=None, baseline="trl", goal=goal)


SUPPORTS = [
    *map(_with_support, LINEAR),
    _with_support(LINEAR[1], rows="random"),
    _with_support(LINEAR[1], use="support-entropy"),
]


def _each_use(uses: dict[str, tuple[float, float]]) -> list[Case]:
    return [replace(case, use=use, target=pair[case.name == "gpt2"]) for use, pair in uses.items() for case in LINEAR]


SUITES = {
    "linear": LINEAR,
    "memory": MEMORY,
    "neighbours": NEIGHBOURS,
    "sweep": SWEEP,
    "uses": _each_use(USES),
    "logits": LOGITS,
    "statistics": [*_each_use(STATISTICS_USES), *SUPPORTS],
    "logit-statistics": [
        replace(LOGITS[0], use=use, target=None) for use in ("log-probs", "entropy", "top-32", "support")
    ],
    # One rank's eighth of llama3-8b's vocabulary.
    "shards": [sized(16384, hidden, 16032, target=1.12, use="sharded") for hidden in (None, 4096)],
    "tenfold": [
        replace(LINEAR[1], name=f"{tokens} tokens", tokens=tokens, use=use, target=target)
        for use, target in (("mean", LINEAR[1].target), ("entropy", STATISTICS_USES["entropy"][0]))
        for tokens in (16384, 163840)
    ],
    # One vocabulary, since a new token count compiles nothing.
    "small-heads": [
        Case(f"2^{power} logits, {tokens}x{hidden}x32768", tokens, hidden, 32768, use="fuse", baseline="eager")
        for hidden in (768, 4096)
        for power in (21, 23, 25, 26, 27, 28, 29)
        for tokens in [2**power // 32768]
    ],
    # Before "step", whose CUDA graphs keep memory that the plain model needs.
    "uncompiled": [
        replace(case, use="uncompiled", baseline="eager", goal=f"{speed_up} times eager's speed in 56% of its peak")
        for case, speed_up in zip(STEPS, (1.07, 1.13), strict=True)
    ],
    "step": STEPS,
}
