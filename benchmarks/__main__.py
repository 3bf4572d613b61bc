"""Time our ops beside their floor, eager PyTorch, torch.compile, a chunk loop, and the peer libraries."""

import argparse
import json
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import torch

from . import bags, cases, divergence, fp8, heads, host, scores, step, tables, trainers
from .bags import BagCase
from .cases import PRECISIONS, ROWS, STATISTICS_USES, SUPPORT_USES, USES, Case, sized
from .contenders import CONTENDERS
from .divergence import DivergenceCase
from .host import HostCase
from .measure import measure
from .report import plot, table
from .scores import ScoreCase
from .tables import TablesCase
from .trainers import TrainerCase

AnyCase = Case | DivergenceCase | BagCase | TablesCase | ScoreCase | HostCase | TrainerCase
SUITES: dict[str, Sequence[AnyCase]] = {
    **cases.SUITES,
    **fp8.SUITES,
    **divergence.SUITES,
    **bags.SUITES,
    **tables.SUITES,
    **scores.SUITES,
    **host.SUITES,
    **trainers.SUITES,
}
MEASURES = {"step": step.measure, "uncompiled": step.measure, "fuse": heads.measure, "fp8": fp8.measure}


def shape(text: str) -> list[int]:
    sizes = text.split("x")
    if len(sizes) not in (2, 3) or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"expected TOKENSxHIDDENxVOCABULARY or TOKENSxVOCABULARY, got {text!r}")
    return [int(size) for size in sizes]


def _adjusted(case: AnyCase, args: argparse.Namespace) -> AnyCase:
    if not isinstance(case, Case) or case.use in ("step", "uncompiled"):  # a model makes its own rows
        return case
    takes_curve = args.curve and case.hidden is not None and case.use != "128MiB"
    return replace(case, rows=args.rows or case.rows, curve=tuple(args.curve) if takes_curve else case.curve)


def parse(argv: list[str] | None = None) -> tuple[argparse.Namespace, list[AnyCase]]:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--suite", nargs="+", choices=SUITES, default=list(SUITES))
    parser.add_argument("--match", default="", help="only the cases whose title contains this")
    contenders = list(CONTENDERS | fp8.CONTENDERS | step.CONTENDERS | step.UNCOMPILED)
    parser.add_argument("--contenders", nargs="+", choices=contenders, default=contenders)
    parser.add_argument("--rounds", type=int, default=5, help="rounds of timings behind each median")
    parser.add_argument("--out", type=Path, default=Path("benchmark-results"), help="folder for the JSON and the plot")
    parser.add_argument("--rows", choices=ROWS, help="of the cross entropies and statistics, instead of each case's")
    parser.add_argument("--curve", nargs="+", type=int, metavar="MIB", help="workspaces that race beside the default")
    own = parser.add_argument_group("your own shape, instead of the suites")
    own.add_argument("--shape", type=shape, help="TOKENSxHIDDENxVOCABULARY, or TOKENSxVOCABULARY for logits")
    own.add_argument(
        "--use", choices=["mean", "sharded", "fp8", *USES, *STATISTICS_USES, *SUPPORT_USES], default="mean"
    )
    own.add_argument("--ignored", type=float, default=0.0, help="share of the targets that are ignored")
    own.add_argument("--softcap", type=float)
    own.add_argument("--dtype", choices=["bfloat16", "float16", "float32", *PRECISIONS], default="bfloat16")
    args = parser.parse_args(argv)
    if not 0 <= args.ignored < 1:
        parser.error("--ignored must be at least 0 and below 1")
    if args.rounds < 1:
        parser.error("--rounds must be at least 1")
    if min(args.curve or [1]) < 1:
        parser.error("--curve takes workspaces of at least 1 MiB")
    if args.shape is None:
        chosen = [case for suite in args.suite for case in SUITES[suite] if args.match in case.title]
        if not chosen:
            parser.error(f"no case's title contains {args.match!r}")
        return args, [_adjusted(case, args) for case in chosen]
    hidden = args.shape[1] if len(args.shape) == 3 else None
    if hidden is None and args.use not in (
        "mean",
        "sharded",
        "per-token",
        "log-probs",
        "entropy",
        "top-32",
        *SUPPORT_USES,
    ):
        parser.error(f"--use {args.use} needs a hidden size in --shape")
    precision = args.dtype if args.dtype in PRECISIONS else None
    options = {"use": args.use, "ignored": args.ignored, "softcap": args.softcap, "precision": precision}
    dtype = torch.float32 if precision else getattr(torch, args.dtype)
    return args, [_adjusted(sized(args.shape[0], hidden, args.shape[-1], dtype=dtype, **options), args)]


def main(argv: list[str] | None = None) -> None:
    args, chosen = parse(argv)
    if not torch.cuda.is_available():
        sys.exit("The benchmark needs a CUDA GPU, and PyTorch finds none.")
    args.out.mkdir(parents=True, exist_ok=True)
    card = torch.cuda.get_device_name()
    machine = {"card": card, "torch": torch.__version__, "triton": version("triton")}
    results = []
    for number, case in enumerate(chosen, 1):
        print(f"[{number}/{len(chosen)}] {case.title}", file=sys.stderr, flush=True)
        if isinstance(case, BagCase):
            results.append(bags.measure(case, args.contenders, args.rounds))
        elif isinstance(case, TablesCase):
            results.append(tables.measure(case, args.contenders, args.rounds))
        elif isinstance(case, DivergenceCase):
            results.append(divergence.measure(case, args.contenders, args.rounds))
        elif isinstance(case, ScoreCase):
            results.append(scores.measure(case, args.contenders, args.rounds))
        elif isinstance(case, HostCase):
            results.append(host.measure(case, args.contenders, args.rounds))
        elif isinstance(case, TrainerCase):
            results.append(trainers.measure(case, args.contenders, args.rounds))
        else:
            results.append(MEASURES.get(case.use, measure)(case, args.contenders, args.rounds))
        print(table(results[-1]), flush=True)
        (args.out / "results.json").write_text(json.dumps({**machine, "results": results}, indent=1))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()
    plot(results, card, args.out / "results.png")
    print(f"Wrote results.json and results.png to {args.out}")


if __name__ == "__main__":
    main()
