"""Checks that the docs can be followed: check_docs.py path/to/train-hybrid.

Every link must lead to a file and a heading, every path into the repository must exist, and cargo and train-hybrid
must know every command and flag that is shown. Nothing is built or trained.
"""

import argparse
import re
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from itertools import dropwhile, groupby
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FENCED = re.compile(r"^```(\w*).*?\n(.*?)^```", re.MULTILINE | re.DOTALL)
REPOSITORY_PATH = re.compile(r"(?<![\w/.-])(?:configs|custom_ops|docs|examples|notebooks|scripts|src|tests)/[\w./*-]*")
PLACEHOLDER = re.compile(r"<\w+>|(?<![\w-])[A-Z]+(?![\w-])")
# How clap, which both programs use, refuses a word. A value may be refused for standing in for a placeholder.
UNKNOWN_WORD = re.compile(r"unexpected argument|unrecognized subcommand|no such command")
# One fault of each kind. The checks must find them all.
WRONG_PAGE = """
[a](missing.md), [b](#no-heading), `configs/missing.toml` and `train-hybrid export run --too folder`.
```sh
VARIABLE=1 cargo run --workspace --example kernels -- check  # a comment
cargo run -- --confg train.toml
train-hybrid generate run --prompt "Q & A" && mpirun -n 2 train-hybrid --resum
```
"""
PLANTED_FAULTS = 7


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page: Path) -> Iterator[str]:
    for link in re.findall(r"\]\((?!https?:)([^)]*)\)", FENCED.sub("", page.read_text())):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"the link {link} leads nowhere"


def missing_paths(page: Path) -> Iterator[str]:
    for path in REPOSITORY_PATH.findall(PLACEHOLDER.sub("*", page.read_text())):
        if not any(ROOT.glob(path.rstrip("./"))):
            yield f"there is no {path}"


def command_lines(page: Path) -> Iterator[str]:
    """Of shell blocks and of code in the text."""
    text = page.read_text()
    blocks = [block.replace("\\\n", " ") for language, block in FENCED.findall(text) if language == "sh"]
    lines = [line for block in blocks for line in block.splitlines()] + re.findall(r"`([^`]+)`", FENCED.sub("", text))
    for line in lines:
        if re.search(r"(cargo|train-hybrid)\s", line):
            # A synopsis is taken with all its options, and a number for each placeholder.
            yield PLACEHOLDER.sub("1", re.sub(r"[][()|]|\.\.\.", "", line))


def commands(line: str) -> Iterator[list[str]]:
    """The calls of either program in a line, without what launches them or takes their output."""
    for is_operator, group in groupby(shlex.split(line, comments=True), lambda word: word in ("&&", ">")):
        words = list(dropwhile(lambda word: word not in ("cargo", "train-hybrid"), group))
        if is_operator or not words:
            continue
        end = words.index("--") if "--" in words else len(words)
        yield words[:end]
        if words[:2] == ["cargo", "run"] and "--example" not in words:
            yield ["train-hybrid", *words[end + 1 :]]


def unknown_commands(page: Path, program: Path) -> Iterator[str]:
    for line in command_lines(page):
        for name, *words in commands(line):
            # Both read the words in order, so they get to `--help` only past known ones. A flag may take the first.
            command = [str(program) if name == "train-hybrid" else name, *words, "--help", "--help"]
            printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
            if UNKNOWN_WORD.search(printed):
                yield f"{shlex.join([name, *words])}: {printed.splitlines()[0]}"


def faults(page: Path, program: Path) -> list[str]:
    return [*broken_links(page), *missing_paths(page), *unknown_commands(page, program)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path)
    program = parser.parse_args().program.resolve()
    with tempfile.TemporaryDirectory() as folder:
        wrong = Path(folder, "wrong.md")
        wrong.write_text(WRONG_PAGE)
        if len(planted := faults(wrong, program)) != PLANTED_FAULTS:
            sys.exit(f"of {PLANTED_FAULTS} planted faults, these were found: {planted}")
    pages = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    found = [f"{page.relative_to(ROOT)}: {fault}" for page in pages for fault in faults(page, program)]
    print(*found, f"{len(pages)} pages, {len(found)} faults", sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
