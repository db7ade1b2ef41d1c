"""Our speed and memory beside a peer's, on a CPU or a GPU. It prints one table.

    python examples/benchmarks/speed.py
    python examples/benchmarks/speed.py --only gpu --repeats 1   # random weights, so it needs no network

Each measurement runs in a process of its own, so that its peak memory is its own, and the sides take turns.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import speed_scoring as scoring
from measuring import CUDA, machine, matmul_rate
from speed_ablations import sampling, update
from speed_training import Run, distillation, ours, rloo

from trl_induced_reward.storage.formats import write_record

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
SMALL = "random-5M", "random-14M"


def trainers(run: Run, with_rloo: bool = True) -> dict:
    sides = {"ours": ours, "DistillationTrainer": distillation} | ({"RLOOTrainer": rloo} if with_rloo else {})
    return {name: partial(side, run) for name, side in sides.items()}


def sides(function, *arguments, names: tuple[str, ...]) -> dict:
    return {name: partial(function, *arguments, name) for name in names}


# Each work's sides. Speeds are compared with the first one's.
WORKS = {
    "smol": trainers(Run(*SMOL, steps=20, batch=4, new_tokens=16)),
    "small": trainers(Run(*SMALL, steps=24, batch=16, new_tokens=32)),
    "length": {
        f"{n} tokens": partial(ours, Run(*SMALL, 2048 // n, 4, n), sync_steps=2, collapse_guard="off")
        for n in (128, 1024)
    },
    "sampler": sides(sampling, SMOL[0], 32, 32, names=("ours", "generate")),
    "cache": sides(sampling, SMALL[0], 16, 512, names=("ours", "stock cache")),
    "update": sides(update, SMOL[0], names=("ours", "padded", "recomputed head")),
    "scoring": sides(scoring.mixed_rows, names=("ours", "padded and sorted")),
    "candidates": sides(scoring.candidates, names=("ours", "padded")),
    "vocabulary": {"ours": scoring.large_vocabulary},
    "alignment": sides(scoring.alignment, names=("rewards", "distributions")),
    "gpu": trainers(Run("random-1.7B", "random-8B", steps=20, batch=16, new_tokens=64), with_rloo=False),
}
HEADER = ["Work", "Side", "Tokens a second (range)", "The first side's speed, ×", "Peak MB", "Also"]


def in_new_process(function):
    context = multiprocessing.get_context("spawn" if CUDA else "forkserver")
    context.set_forkserver_preload(["speed_training", "speed_scoring", "trl.trainer.rloo_trainer"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function).result()


def speed(result: dict) -> float:
    return result["tokens"] / result["seconds"]


def median(runs: list[dict]) -> dict:
    return sorted(runs, key=speed)[len(runs) // 2]


def cells(runs: list[dict], first: dict, rate: float) -> list[str]:
    result, speeds, notes = median(runs), sorted(map(speed, runs)), []
    if "flops" in result:
        sampled, scored = (result[phase] / result["seconds"] for phase in ("sampling", "scoring"))
        notes.append(f"sampling {sampled:.0%}, scoring {scored:.0%}")
        notes.append(f"{result['flops'] / result['seconds'] / rate:.0%} of the matrix-multiply rate")
    notes += [f"{result['peak_mb'] - result['rest_mb']:,.0f} MB above rest"] if "rest_mb" in result else []
    spread = "{1:,.{0}f} ({2:,.{0}f} to {3:,.{0}f})".format(
        int(speed(result) < 100), speed(result), speeds[0], speeds[-1]
    )
    return [
        spread,
        "" if result is first else f"{speed(first) / speed(result):.2f}",
        f"{result['peak_mb']:,.0f}",
        "; ".join(notes),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=[work for work in WORKS if work != "gpu"])
    parser.add_argument("--repeats", type=int, default=3, help="each side's median run is reported")
    parser.add_argument("--output", type=Path, default=Path("runs/speed.json"))
    args = parser.parse_args()

    results = {"machine": machine(), "matmul_flops": (rate := in_new_process(matmul_rate))}
    print(f"{results['machine']}: {rate / 1e9:,.0f} GFLOP/s in matrix multiplication\n")
    print(f"| {' | '.join(HEADER)} |\n{'| --- ' * len(HEADER)}|", flush=True)
    for work in args.only:
        results[work] = runs = {side: [] for side in WORKS[work]}
        for _ in range(args.repeats):
            for side, function in WORKS[work].items():
                runs[side].append(in_new_process(function))
                write_record(args.output, results)
        first = median(next(iter(runs.values())))
        for place, (side, own) in enumerate(runs.items()):
            print(f"| {' | '.join([work * (not place), side, *cells(own, first, rate)])} |", flush=True)


if __name__ == "__main__":
    main()
