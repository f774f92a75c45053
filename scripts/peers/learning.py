"""Trains train_step.py's hybrid on a file's bytes: learning.py MODEL TEXT --steps N --lr LR [--muon] [--fp8].

The last 1% of the file is held out. The rate rises for 5% of the steps, and then falls in a straight line to zero.
Prints one JSON line, whose seconds leave out compiling and validation. With --time-steps, it instead gives the
milliseconds of a step with each optimizer.
"""

import argparse
import json
import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from train_step import (
    MODELS,
    ConvProjection,
    Gdn,
    Hybrid,
    Shape,
    compile_blocks,
    load_conv,
    load_recurrence,
    loss_of,
    make_optimizers,
    update,
    use_fp8,
)

CUDA = torch.cuda.is_available()
DEVICE = "cuda" if CUDA else "cpu"


def initialise(module: nn.Module) -> None:
    """From train-hybrid's distributions, so that neither side starts ahead."""
    if isinstance(module, nn.Linear):
        nn.init.normal_(module.weight, std=0.02)
    elif isinstance(module, ConvProjection):
        nn.init.uniform_(module.taps, -0.5, 0.5)
    elif isinstance(module, Gdn):
        module.dt_bias.data = (0.001 * 100 ** torch.rand_like(module.dt_bias)).expm1().log()


def build(s: Shape, fp8: bool) -> Hybrid:
    with torch.device(DEVICE):
        model = Hybrid(s, load_recurrence("flashqla" if CUDA else "torch"), load_conv("fla" if CUDA else "shifted"))
    model.apply(initialise)
    if fp8:
        use_fp8(model)
    if CUDA:
        compile_blocks(model)
    return model


def train(model: Hybrid, batches: list[Tensor], lr: float, muon: bool) -> float:
    """Returns its seconds."""
    optimizers = make_optimizers(model, muon)
    # Compiles both passes, and changes no weight.
    loss_of(model, batches[0], CUDA).backward()
    model.zero_grad()
    synchronize = torch.cuda.synchronize if CUDA else torch.cpu.synchronize
    synchronize()
    start = time.perf_counter()
    warm_up = max(len(batches) // 20, 2)
    for step, batch in enumerate(batches, 1):
        for group in (group for optimizer in optimizers for group in optimizer.param_groups):
            group["lr"] = lr * min(step / warm_up, (len(batches) - step) / (len(batches) - warm_up))
        loss_of(model, batch, CUDA).backward()
        update(model, optimizers)
    synchronize()
    return time.perf_counter() - start


def step_ms(model: Hybrid, batches: list[Tensor], muon: bool) -> float:
    """The second of two short runs, since the first starts the optimizer's kernels."""
    train(model, batches[:3], 0.0, muon)
    return 1e3 * train(model, batches, 0.0, muon) / len(batches)


def validate(model: Hybrid, rows: Tensor, batch: int) -> float:
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return sum(loss_of(model, part, CUDA).item() * len(part) for part in rows.split(batch)) / len(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--muon", action="store_true")
    parser.add_argument("--fp8", action="store_true")
    parser.add_argument("--time-steps", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(1)
    s = replace(MODELS[args.model], vocab=264)
    text = torch.frombuffer(bytearray(args.text.read_bytes()), dtype=torch.uint8).to(DEVICE).long()
    rows, valid = (part.unfold(0, s.tokens + 1, s.tokens) for part in text.tensor_split([len(text) * 99 // 100]))
    order = torch.cat([torch.randperm(len(rows)) for _ in range(args.steps * s.batch // len(rows) + 1)])
    model = build(s, args.fp8)
    batches = list(rows[order].split(s.batch)[: args.steps])
    if args.time_steps:
        print(json.dumps({"AdamW": step_ms(model, batches, muon=False), "Muon": step_ms(model, batches, muon=True)}))
    else:
        seconds = train(model, batches, args.lr, args.muon)
        print(json.dumps({"seconds": seconds, "valid_loss": validate(model, valid, s.batch)}))


if __name__ == "__main__":
    main()
