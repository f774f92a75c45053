"""Runs notebooks in the evcxr kernel, and fails if a cell does not compile, returns an error or panics.

Start it through scripts/run-notebooks, which installs the tools.

evcxr reports only a compile error to Jupyter. After a `?` or a panic it prints, forgets the cell's new variables, and
says that all went well. So each cell is run with one more variable at its start, which must exist afterwards.
"""

import argparse
import fcntl
import json
import os
import re
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty
from typing import Any

import nbformat
from nbclient.exceptions import CellExecutionError
from nbclient.util import ensure_async, run_sync
from nbconvert.preprocessors import ExecutePreprocessor

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = ROOT / "notebooks"
# What a cell must not do, and what its failure then says.
FAULTS = {
    "returns an error": ('"one".parse::<u8>()?;', "invalid digit"),
    "ends in an error value": ('"one".parse::<u8>()', "InvalidDigit"),
    "panics": ('if std::hint::black_box(true) { panic!("on purpose") }', "on purpose"),
    "does not compile": ('let number: u8 = "one";', "mismatched types"),
}
QUIET_SECONDS = 0.5
SPEED_CONFIG = ROOT / "configs/bench/cpu-5m.toml"
SPEED_STEPS = 12
SPEED_ROUNDS = 5
SLOWEST_SHARE = 0.8


class CellFailed(Exception):
    def __init__(self, index: int, cause: str) -> None:
        super().__init__(f"cell {index + 1} failed:\n{cause}")
        self.index = index


def printed(cell: Any) -> str:
    return "".join(output.get("text") or output.get("data", {}).get("text/plain", "") for output in cell.outputs)


class StrictExecutor(ExecutePreprocessor):
    def preprocess_cell(self, cell: Any, resources: Any, index: int) -> tuple[Any, Any]:
        if cell.cell_type != "code":
            return cell, resources
        source, marker = cell.source, f"cell_{index}_ran_to_its_end"
        # evcxr takes its `:commands` only before any code.
        cell.source = re.sub(r"\A(\s*(:|//).*(\n|\Z))*", rf"\g<0>\nlet {marker}: () = ();\n", source, count=1)
        try:
            super().preprocess_cell(cell, resources, index)
        except CellExecutionError as error:
            raise CellFailed(index, "\n".join(cell.outputs[-1].get("traceback", [str(error)]))) from None
        cell.source = source
        self.collect_late_output(cell, index)
        values = [output.data.get("text/plain", "") for output in cell.outputs if "data" in output]
        in_another_thread = re.search(r"^thread '.*panicked at", printed(cell), re.MULTILINE)
        if not self.has_variable(marker) or in_another_thread or any(value.startswith("Err(") for value in values):
            raise CellFailed(index, printed(cell))
        return cell, resources

    def collect_late_output(self, cell: Any, index: int) -> None:
        """evcxr passes on what a cell prints from another thread, at times after it has said that the cell is done."""

        async def next_message() -> Any:
            return await ensure_async(self.kc.get_iopub_msg(timeout=QUIET_SECONDS))

        with suppress(Empty):
            while message := run_sync(next_message)():
                if message["msg_type"] == "stream":
                    self.process_message(message, cell, index)

    def has_variable(self, name: str) -> bool:
        probe = nbformat.v4.new_code_cell(":vars")
        self.nb.cells.append(probe)
        self.execute_cell(probe, len(self.nb.cells) - 1, store_history=False)
        self.nb.cells.pop()
        return name in printed(probe)


def execute(notebook: Any, folder: Path) -> None:
    executor = StrictExecutor(kernel_name="rust", timeout=3600, startup_timeout=600, record_timing=False)
    executor.preprocess(notebook, {"metadata": {"path": str(folder)}})


def notebook_of(*sources: str) -> Any:
    return nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source) for source in sources])


def prove_that_faults_are_caught() -> None:
    for fault, (source, phrase) in FAULTS.items():
        try:
            execute(notebook_of('let sound: u8 = "1".parse()?;', source), NOTEBOOKS)
        except CellFailed as failure:
            if failure.index != 1 or phrase not in re.sub(r"\x1b\[[0-9;]*m", "", str(failure)):
                raise
            print(f"ok: a notebook fails if a cell {fault}", flush=True)
        else:
            sys.exit(f"a notebook passed although a cell {fault}")


def tidy(notebook: Any) -> None:
    """Leaves out what depends on the machine: cargo's progress, and the number of kernel messages."""
    for number, cell in enumerate((cell for cell in notebook.cells if cell.cell_type == "code"), 1):
        outputs: list[Any] = []
        for output in cell.outputs:
            if output.output_type != "stream":
                outputs.append(output)
            elif text := re.sub(r"(?m)^\s*(Compiling|Downloaded|Downloading) .*\n?", "", output.text):
                if outputs and outputs[-1].get("name") == output.name:
                    text = outputs.pop().text + text
                outputs.append(nbformat.v4.new_output("stream", name=output.name, text=text))
        cell.outputs, cell.execution_count = outputs, number
        for output in outputs:
            if "execution_count" in output:
                output.execution_count = number


@contextmanager
def without_new_runs(folder: Path) -> Iterator[None]:
    """Removes the run folders that a notebook adds, and no others."""
    earlier = set(folder.glob("runs/*"))
    try:
        yield
    finally:
        for run in set(folder.glob("runs/*")) - earlier:
            shutil.rmtree(run)


def run(path: Path, update: bool) -> None:
    notebook, started = nbformat.read(path, as_version=4), time.monotonic()
    print(f"running {path.name}", flush=True)
    with without_new_runs(path.parent):
        execute(notebook, path.parent)
    tidy(notebook)
    text = nbformat.writes(notebook)
    if path.parent == NOTEBOOKS and ("<svg" not in text or str(ROOT) + "/" in text):
        sys.exit(f"{path.name} must show a plot, and no absolute path")
    if update:
        path.write_text(text + "\n")
    print(f"ok: {path.name}, {time.monotonic() - started:.0f} s", flush=True)


def compare_speed(program: Path) -> None:
    """Trains in a notebook with the tour's first cell and with `program` in turn, so both meet the same load."""
    setup = next(cell.source for cell in nbformat.read(NOTEBOOKS / "tour.ipynb", 4).cells if cell.cell_type == "code")
    with tempfile.TemporaryDirectory() as folder:
        rounds = f"""
        fn cpu_seconds() -> [f64; 2] {{
            let stat = std::fs::read_to_string("/proc/self/stat").unwrap_or_default();
            let field = |at: usize| stat.split(' ').nth(at).map_or(f64::NAN, |ticks| ticks.parse().unwrap());
            [13, 15].map(|user| (field(user) + field(user + 1)) / {os.sysconf("SC_CLK_TCK")}.0)
        }}
        for round in 0..{SPEED_ROUNDS} {{
            let (before, file) = (cpu_seconds(), {json.dumps(str(SPEED_CONFIG))});
            let config = train_hybrid::Config::load(file)?.with("train.steps", {SPEED_STEPS})?;
            let options = train_hybrid::TrainOptions::default().out(format!("{folder}/notebook-{{round}}"));
            train_hybrid::Trainer::with_options(&config, &options)?.train()?;
            let between = cpu_seconds();
            std::process::Command::new({json.dumps(str(program))})
                .args(["--config", file, "--set", "train.steps={SPEED_STEPS}", "--device", "cpu", "--out"])
                .arg(format!("{folder}/command-{{round}}"))
                .output()?;
            println!("CPU seconds {{}} {{}}", between[0] - before[0], cpu_seconds()[1] - before[1]);
        }}"""
        notebook = notebook_of(setup, rounds)
        execute(notebook, NOTEBOOKS)
        seconds = re.findall(r"CPU seconds (\S+) (\S+)", printed(notebook.cells[1]))
        rates = []
        for side, name in enumerate(["notebook", "command"]):
            files = Path(folder).glob(f"{name}-*/metrics.jsonl")
            rows = [json.loads(line) for file in files for line in file.read_text().splitlines()[2:]]
            rates.append(statistics.median(row["tokens_per_s"] for row in rows))
            used = statistics.median(float(pair[side]) for pair in seconds)
            print(f"{name:9} {rates[-1]:8,.0f} tokens/s  {used:6.2f} CPU seconds a run")
    print(f"the notebook has {rates[0] / rates[1]:.0%} of the command's speed")
    if rates[0] < SLOWEST_SHARE * rates[1]:
        sys.exit(1)


def main() -> None:
    parser = argparse.ArgumentParser("run-notebooks", description=__doc__.splitlines()[0])
    parser.add_argument("notebooks", nargs="*", type=Path, help="default: a test of this script, then notebooks/*")
    parser.add_argument("--update", action="store_true", help="write the outputs into the notebooks")
    parser.add_argument("--speed", type=Path, metavar="PROGRAM", help="only time a notebook against this train-hybrid")
    args = parser.parse_args()
    # Two kernels in one build folder would overwrite each other's code.
    with open(Path(os.environ["EVCXR_TMPDIR"]) / "in-use", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            if args.speed:
                return compare_speed(args.speed.resolve(strict=True))
            if not args.notebooks:
                prove_that_faults_are_caught()
            for path in args.notebooks or sorted(NOTEBOOKS.glob("*.ipynb")):
                run(path.resolve(), args.update)
        except CellFailed as failure:
            sys.exit(str(failure))


if __name__ == "__main__":
    main()
