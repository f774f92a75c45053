"""Runs train-hybrid and its PyTorch peer one after the other on this machine, and prints a Markdown table.

compare.py path/to/train-hybrid step [MODEL...]       the training step; a name may end in -lora or -fp8
compare.py path/to/train-hybrid learn TEXT [MODEL]    the time to AdamW's loss after an epoch of TEXT's bytes
compare.py path/to/train-hybrid muon [MODEL...]       Muon's update alone, on a GPU
compare.py path/to/train-hybrid gdn [SHAPE...]        the GDN recurrence
compare.py path/to/train-hybrid attention [SHAPE...]  causal attention, on a GPU
compare.py path/to/train-hybrid lora TRAIN VALID      100 steps of LoRA on SmolLM2, with these two files of chats

On a GPU the peers of `step`, `learn` and `gdn` need FLA, FlashQLA, TileLang and torchao (peers/pack.sh), and compile
for minutes at each new shape.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

ROOT = Path(__file__).resolve().parent.parent
Row = dict[str, object]
# The bytes and an end token, rounded up for fast products, as in peers/learning.py.
BYTE_VOCABULARY = 264


class Outcome(NamedTuple):
    """A run's last validation loss, the seconds of its steps, and their number."""

    loss: float
    seconds: float
    steps: int


def figures(*command: object) -> dict[str, Any]:
    """The JSON object on a command's last line."""
    done = subprocess.run([str(word) for word in command], stdout=subprocess.PIPE, text=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def peer(script: str, *arguments: str) -> dict[str, Any]:
    return figures(sys.executable, ROOT / "scripts/peers" / script, *arguments)


def our_step(program: Path, model: str, *flags: str) -> dict[str, Any]:
    return figures(program, "bench", "step", "--config", ROOT / f"configs/bench/{model}.toml", "--json", *flags)


def gpu_step(program: Path, model: str) -> Row:
    fp8, lora = model.endswith("-fp8"), model.endswith("-lora")
    config = model.removesuffix("-fp8")
    ours = our_step(program, config, *["--precision=fp8"] * fp8)
    theirs = peer("train_step.py", config.removesuffix("-lora"), *["--lora"] * lora, *["--fp8"] * fp8)
    return {
        "Model": model,
        "Step, ms": ours["step_ms"],
        "PyTorch, ms": theirs["step_ms"],
        "Speed-up": f"{theirs['step_ms'] / ours['step_ms']:.2f}",
        "Peak, GiB": f"{ours['peak_gib']:.1f}",
        "PyTorch, GiB": theirs["peak_gib"],
        "First step, s": f"{ours['first_step_s']:.1f}",
        "PyTorch, s": theirs["first_step_s"],
    }


def cpu_step(program: Path, model: str, precision: str) -> Row:
    flags = ["--steps", "5"] + ["--bf16"] * (precision == "bf16")
    eager, compiled = (peer("train_step.py", model, *flags, *mode)["step_ms"] for mode in (["--eager"], []))
    ours = our_step(program, model, "--precision", precision)["step_ms"]
    return {
        "Model": f"{model}, {precision}",
        "Step, ms": ours,
        "PyTorch eager, ms": eager,
        "PyTorch compiled, ms": compiled,
        "Speed-up": f"{min(eager, compiled) / ours:.2f}",
    }


def muon(program: Path, model: str) -> Row:
    """The blocks' wide matrices alone: both sides leave the rest to AdamW."""
    theirs = peer("muon_update.py", model)["update_ms"]
    kernels = our_step(program, model, "--set=optimizer.type=muon", "--profile")["kernels"]
    ours = sum(kernel["ms"] for kernel in kernels if kernel["name"].startswith("muon"))
    return {"Model": model, "Update, ms": f"{ours:.1f}", "PyTorch, ms": theirs, "Speed-up": f"{theirs / ours:.2f}"}


def read_run(run: Path) -> Outcome:
    metrics = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    steps = [{"tokens": 0}, *(row for row in metrics if "loss" in row)]
    seconds = sum((row["tokens"] - last["tokens"]) / row["tokens_per_s"] for last, row in pairwise(steps))
    return Outcome(metrics[-1]["valid_loss"], seconds, metrics[-1]["step"])


def our_learning(program: Path, model: str, text: str, *changes: str) -> Outcome:
    changes += (f"data.train={text}", "data.valid_fraction=0.01", f"model.vocab_size={BYTE_VOCABULARY}")
    changes += ("train.eval_every=0", "train.save_every=0", "optimizer.schedule=linear", "optimizer.min_lr=0")
    config = ["--config", ROOT / f"configs/bench/{model}.toml", *(f"--set={change}" for change in changes)]
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([program, *map(str, config), "--out", Path(folder) / "run"], stdout=sys.stderr, check=True)
        return read_run(Path(folder) / "run")


def longer(percent: int, loss: float, target: float) -> int:
    """The next share of the epoch to try after a miss, in steps of 5%, if loss falls no faster than steps ** -0.2."""
    return max(percent + 5, 5 * math.floor(percent * (loss / target) ** 5 / 5))


def learning(program: Path, model: str, text: str, args: argparse.Namespace) -> Iterator[Row]:
    """A rate falls to zero at a run's end, so a side that misses the loss trains again, for longer.

    For PyTorch, FP8 and Muon can each cost more than they save. So its step is timed in every setting, and the run
    that would end soonest goes first. The first to reach the loss is then its best.
    """
    cuda = torch.cuda.is_available()
    precisions = {"bf16": [], "FP8": ["--fp8"]} if cuda else {"f32": []}
    optimizers = {"AdamW": [f"--lr={args.adamw_lr}"], "Muon": [f"--lr={args.muon_lr}", "--muon"]}
    target = our_learning(program, model, text, "train.epochs=1", f"optimizer.lr={args.adamw_lr}")

    def steps(percent: int) -> int:
        if percent > 200:
            sys.exit("two epochs do not reach the target")
        return round(target.steps * percent / 100)

    def row(name: str, run: Outcome) -> Row:
        return {
            "Run": name + ": too short" * (run.loss > target.loss),
            "Steps": run.steps,
            "Validation loss": f"{run.loss:.4f}",
            "Seconds": f"{run.seconds:.1f}",
        }

    yield row("Ours, AdamW: the target", target)
    percent = args.first_percent
    changes = ["optimizer.type=muon", f"optimizer.lr={args.muon_lr}", *["train.precision=fp8"] * cuda]
    while True:
        ours = our_learning(program, model, text, f"train.steps={steps(percent)}", *changes)
        yield row("Ours, Muon" + " in FP8" * cuda, ours)
        if ours.loss <= target.loss:
            break
        percent = longer(percent, ours.loss, target.loss)

    step_ms = {
        (optimizer, precision): ms
        for precision, flags in precisions.items()
        for optimizer, ms in peer("learning.py", model, text, "--time-steps", *flags).items()
    }
    print("PyTorch's step, ms:", *(f"{o} in {p} {ms:.1f};" for (o, p), ms in step_ms.items()), file=sys.stderr)
    percents = {setting: 100 if setting[0] == "AdamW" else args.first_percent for setting in step_ms}
    while True:
        setting = optimizer, precision = min(step_ms, key=lambda setting: percents[setting] * step_ms[setting])
        count = steps(percents[setting])
        run = peer("learning.py", model, text, f"--steps={count}", *optimizers[optimizer], *precisions[precision])
        yield row(f"PyTorch, {optimizer} in {precision}", Outcome(run["valid_loss"], run["seconds"], count))
        if run["valid_loss"] <= target.loss:
            print(f"\nPyTorch takes {run['seconds'] / ours.seconds:.2f} times as long.")
            return
        percents[setting] = longer(percents[setting], run["valid_loss"], target.loss)


def transformers_gdn_ms() -> float:
    """Forward and backward on the inputs of `bench gdn --shape cpu`."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    shape = (2, 2048, 8, 128)
    q, k, v = F.normalize(torch.randn(shape), dim=-1), F.normalize(torch.randn(shape), dim=-1), torch.randn(shape)
    g, beta = -torch.logspace(-4, 0, 8) * F.softplus(torch.randn(shape[:3])), torch.randn(shape[:3]).sigmoid()
    inputs, d_out, seconds = [x.requires_grad_() for x in (q, k, v, g, beta)], torch.randn(shape), []
    for _ in range(6):
        start = time.perf_counter()
        torch.autograd.grad(torch_chunk_gated_delta_rule(q, k, v, g=g, beta=beta)[0], inputs, d_out)
        seconds.append(time.perf_counter() - start)
    return round(1e3 * statistics.median(seconds[1:]), 1)


def gdn(program: Path, shape: str) -> Row:
    ours = figures(program, "bench", "gdn", "--shape", shape, "--json")
    if shape == "cpu":
        name, theirs = "transformers, ms", transformers_gdn_ms()
    else:
        name, theirs = "FlashQLA's kernels, ms", peer("gdn_kernel.py", "flashqla", shape)["kernels_only_ms"]
    return {
        "Shape": shape,
        "Forward, ms": ours["forward_ms"],
        "With backward, ms": ours["forward_backward_ms"],
        name: theirs,
        "Speed-up": f"{theirs / ours['forward_backward_ms']:.2f}",
    }


def attention(program: Path, shape: str) -> Row:
    ours = figures(program, "bench", "attention", "--shape", shape, "--device", "cuda", "--json")
    theirs = peer("attention.py", shape)
    return {
        "Shape": shape,
        "Forward, ms": ours["forward_ms"],
        "With backward, ms": ours["forward_backward_ms"],
        "cuDNN, ms": theirs["cudnn_ms"],
        "Flash attention, ms": theirs["flash_ms"],
        "Speed-up": f"{min(theirs['cudnn_ms'], theirs['flash_ms']) / ours['forward_backward_ms']:.2f}",
    }


def lora_row(name: str, loss: float, steps_s: float, command_s: float, peak_gib: float | None) -> Row:
    return {
        "Run": name,
        "Validation loss": f"{loss:.4f}",
        "The steps, s": f"{steps_s:.1f}",
        "The command, s": f"{command_s:.1f}",
        "Peak, GiB": "" if peak_gib is None else f"{peak_gib:.2f}",
    }


def lora(program: Path, train: str, valid: str, folder: Path) -> list[Row]:
    """Both sides see the same chats in the same order. Our peak is that of a step whose rows are all full."""
    changes = [f"data.train={train}", f"data.valid={valid}", "data.shuffle=false"]
    changes += ["data.seq_len=512", "optimizer.lr=2e-4"]
    rows = []
    for quantize in ("false", "q8_0", "tcq4", "q4_0"):
        config = ["--config", ROOT / "configs/smollm2-lora.toml", f"--set=lora.quantize={quantize}"]
        config += [f"--set={change}" for change in changes]
        start = time.perf_counter()
        subprocess.run([program, *map(str, config), "--out", folder / quantize], stdout=sys.stderr, check=True)
        seconds = time.perf_counter() - start
        loss, steps_s, _ = read_run(folder / quantize)
        peak = figures(program, "bench", "step", *config, "--steps=1", "--json")["peak_gib"]
        name = "Ours" if quantize == "false" else f"Ours, {quantize}"
        rows.append(lora_row(name, loss, steps_s, seconds, peak))
    start = time.perf_counter()
    theirs = peer("peft_lora.py", str(folder / "false/config.toml"))
    print(f"the loss before training: {theirs['loss_before']:.4f}", file=sys.stderr)
    return [*rows, lora_row("PEFT", theirs["loss"], theirs["steps_s"], time.perf_counter() - start, theirs["peak_gib"])]


def print_table(rows: Iterable[Row]) -> None:
    """Each row as soon as it is measured, which can take minutes."""
    for number, row in enumerate(rows):
        if number == 0:
            print("| " + " | ".join(row) + " |\n" + "|---" * len(row) + "|")
        print("| " + " | ".join(map(str, row.values())) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("program", type=Path)
    parser.add_argument("what", choices=("step", "learn", "muon", "gdn", "attention", "lora"))
    parser.add_argument("names", nargs="*")
    parser.add_argument("--adamw-lr", type=float, default=1e-3, help="learn: AdamW's rate")
    parser.add_argument("--muon-lr", type=float, default=3e-3, help="learn: Muon's rate")
    parser.add_argument("--first-percent", type=int, default=75, help="learn: how much of the epoch Muon tries first")
    args = parser.parse_args()
    program, cuda = args.program.resolve(), torch.cuda.is_available()
    if args.what == "lora":
        if len(args.names) != 2:
            parser.error("lora needs a training file and a validation file")
        with tempfile.TemporaryDirectory() as folder:
            print_table(lora(program, args.names[0], args.names[1], Path(folder)))
    elif args.what == "learn":
        if len(args.names) not in (1, 2):
            parser.error("learn needs a text file")
        model = args.names[1] if len(args.names) == 2 else "hybrid-370m" if cuda else "cpu-5m"
        print_table(learning(program, model, args.names[0], args))
    elif args.what == "muon":
        if not cuda:
            parser.error("muon needs a CUDA card")
        print_table(muon(program, model) for model in args.names or ["hybrid-370m", "hybrid-1.4b"])
    elif args.what == "gdn":
        shapes = args.names or (["pretrain", "grouped", "long", "narrow"] if cuda else ["cpu"])
        print_table(gdn(program, shape) for shape in shapes)
    elif args.what == "attention":
        if not cuda:
            parser.error("attention is compared with cuDNN, which needs a CUDA card")
        print_table(attention(program, shape) for shape in args.names or ["long", "short", "batch", "head-128"])
    elif cuda:
        print_table(gpu_step(program, model) for model in args.names or ["hybrid-125m", "hybrid-370m", "hybrid-1.4b"])
    else:
        models = args.names or ["cpu-5m"]
        print_table(cpu_step(program, model, precision) for model in models for precision in ("f32", "bf16"))


if __name__ == "__main__":
    main()
