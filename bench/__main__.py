"""`python -m bench [command]`. See docs/benchmarks.md."""

import argparse
import importlib
import json
import os
import sys
from pathlib import Path

from . import gpu, runner

TIMINGS = "core", "fisher", "layers", "kronecker", "measuring", "optimizer", "sweep", "host", "jax"
EXPERIMENTS = (
    "split-mnist",
    "split-mnist-time",
    "permuted-mnist",
    "ten-permutations",
    "budget",
    "drift",
    "frontier",
)


def main():
    os.environ.setdefault("USE_HUB_KERNELS", "0")
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = [*TIMINGS, *EXPERIMENTS, "sharded", "gpu", "report"]
    parser.add_argument("command", nargs="?", default="core", choices=commands)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--quick", action="store_true", help="toy sizes, to rehearse")
    parser.add_argument("--only", default="", help="a regular expression for the cases to time")
    parser.add_argument("--data", help="the data file of an experiment")
    parser.add_argument("--output", help="the results file; by default one in bench/results")
    args = parser.parse_args()
    name = "gpu" if args.command == "gpu" else f"{args.command}-{args.device}"
    folder = gpu.ROOT / "build" if args.quick else runner.RESULTS
    path = args.output or folder / f"{name}.json"
    if args.command == "gpu":
        return gpu.main(path, rehearse=args.quick)
    module = importlib.import_module(f"bench.{args.command.replace('-', '_')}")
    if args.command == "report":
        return module.main()
    if args.command == "sharded":
        return module.main(path, args.quick, args.only)
    if args.command in EXPERIMENTS:
        if not args.data:
            parser.error(f"{args.command} needs --data: see docs/benchmarks.md")
        options = {}
        if args.only and args.command == "frontier":
            options = {"only": args.only, "earlier": json.loads(Path(path).read_text())["runs"]}
        results = module.main(args.data, args.device, args.quick, **options)
        return runner.write(path, {"machine": runner.machine(args.device), **results})
    cases = module.cases(args.device, args.quick)
    return bool(runner.run(cases, args.device, path, args.quick, args.only)["failures"])


if __name__ == "__main__":
    sys.exit(main())
