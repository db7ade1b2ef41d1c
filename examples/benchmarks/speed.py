"""Our speed and memory beside a peer's, on a CPU or a GPU.

    python examples/benchmarks/speed.py
    python examples/benchmarks/speed.py --only chat --steps 20 --repeats 3

Each measurement runs in a process of its own, so that its peak memory is its own, and the sides take turns.
"""

import argparse
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import speed_scoring as scoring
import speed_training as training
from measuring import machine, matmul_rate

from trl_induced_reward.storage import write_record

DATA = Path(__file__).parents[1] / "data"

# Each work's sides: a function and its arguments. Speeds are compared with the first side's.
WORKS = {
    "chat": {
        "ours": (training.ours, "chat"),
        "RLOO": (training.rloo, False),
        "RLOO, sampling ahead": (training.rloo, True),
    },
    "seq2seq": {"ours": (training.ours, "seq2seq"), "plain loop": (training.plain_loop,)},
    "gold": {"teacher forcing": (training.offline, False), "GOLD": (training.offline, True)},
    **{
        f"score_{kind}": {side: (scoring.mixed_rows, kind, side) for side in ("ours", "padded", "padded and sorted")}
        for kind in ("causal", "seq2seq")
    },
    "candidates": {side: (scoring.candidates, side) for side in ("ours", "padded")},
    "alignment": {side: (scoring.alignment, side) for side in ("credit", "teacher's states")},
    "vocabulary": {"ours": (scoring.large_vocabulary,)},
    "rows": {f"{rows} rows": (scoring.file_of, rows) for rows in (2000, 20000)},
    "sync_steps": {f"sync_steps={steps}": (training.long_period, steps) for steps in (24, 240)},
}


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def describe(result: dict, first: dict, rate: float) -> str:
    speed, ours = (r["tokens"] / r["seconds"] for r in (result, first))
    parts = [f"{speed:,.0f} tokens/s in {result['seconds']:.3g} s", f"peak {result['peak_mb']:,.0f} MB"]
    parts += [f"{result['peak_mb'] - result['rest_mb']:,.0f} MB above rest"] if "rest_mb" in result else []
    parts += [f"the first side is {ours / speed:.2f}× as fast"] if result is not first else []
    if "sampling" in result:
        sampling, scored = (result[phase] / result["seconds"] for phase in ("sampling", "scoring"))
        parts.append(f"sampling {sampling:.0%}, scoring {scored:.0%}, updating {1 - sampling - scored:.0%}")
    if "flops" in result:
        parts.append(f"{result['flops'] / result['seconds'] / rate:.1%} of the matrix-multiply rate")
    return "; ".join(parts + ([result["note"]] if "note" in result else []))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=WORKS, default=list(WORKS))
    parser.add_argument("--chat_model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--causal_model", default="distilbert/distilgpt2", help="for scoring")
    parser.add_argument("--seq2seq_model", default="google-t5/t5-small")
    parser.add_argument("--questions", default=str(DATA / "questions.txt"))
    parser.add_argument("--pairs", default=str(DATA / "paraphrase" / "train.jsonl"))
    parser.add_argument("--steps", type=int, default=20, help="optimizer steps, and also our sync_steps")
    parser.add_argument("--repeats", type=int, default=1, help="each side's median run is reported")
    parser.add_argument("--output", type=Path, default=Path("runs/speed.json"))
    args = parser.parse_args()

    rate = in_new_process(matmul_rate)
    results = {"machine": machine(), "matmul_flops": rate}
    print(f"{results['machine']}: {rate / 1e9:,.0f} GFLOP/s in matrix multiplication", flush=True)
    for work in args.only:
        runs = {side: [] for side in WORKS[work]}
        for _ in range(args.repeats):
            for side, (function, *arguments) in WORKS[work].items():
                runs[side].append(in_new_process(function, args, *arguments))
        medians = {side: sorted(own, key=lambda r: r["seconds"])[len(own) // 2] for side, own in runs.items()}
        for side, result in medians.items():
            print(f"{work}, {side}: {describe(result, next(iter(medians.values())), rate)}", flush=True)
        results[work] = runs
        write_record(args.output, results)


if __name__ == "__main__":
    main()
