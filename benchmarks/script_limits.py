"""How quickly costly Megatron scripts are answered or refused. Target: `dsbatch check` in under 2 s."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from dsbatch.job_files.shell.syntax import MAX_CHARS

LAUNCH = (
    "\ntorchrun --nproc_per_node 8 pretrain_gpt.py --micro-batch-size ${M:-1} --global-batch-size ${G:-64} "
    "--num-layers 8 --hidden-size 512 --num-attention-heads 8 --seq-length 512 --vocab-size 1024 "
)
_ROOM = MAX_CHARS - 8 * len(LAUNCH)
_COMMANDS = {
    "check": "check run.sh",
    "generate": "generate --base run.sh --tp 2 --micro-batch 2 --global-batch 128",
    "plan": "plan --config run.sh --memory 80GiB -o plan --overwrite",
}


class Run(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: int
    outcome: str


def repeated(piece: str, count: int) -> str:
    """`piece` `count` times, with a running number in place of each `§`."""
    return "".join(piece.replace("§", str(number)) for number in range(count))


def filled(piece: str, start: str = "", end: str = "") -> str:
    """`piece` as often as fits in a script between `start` and `end`."""
    count = (_ROOM - len(start) - len(end)) // len(piece.replace("§", "12345"))
    return start + repeated(piece, count) + end


def doubled(seed: str, times: int) -> str:
    return f"A='{seed}'\n" + "A=$A$A\n" * times


def looped(body: str) -> str:
    return "while :; do " * 5 + body + "\ndone" * 5


def scripts() -> Iterator[tuple[str, str]]:
    many, exports = repeated("V§=1\n", 5000), repeated("export V§=1\n", 3000)
    unknown = "[ -f x ] && A='" + repeated("--flag-§ ", 5000) + "'\n"
    before_the_launch = {
        "15,000 assignments": repeated("VAR_§=§\n", 15_000),
        "assignments": filled("a=1\n"),
        "comments": filled("#\n"),
        "a doubling array": "A=(x)\n" + 'A=("${A[@]}" "${A[@]}")\n' * 80,
        "a doubling array of empty items": 'A=("")\n' + 'A=("${A[@]}" "${A[@]}")\n' * 80,
        "doubling arguments": 'set -- ""\n' + 'set -- "$@" "$@"\n' * 80,
        "a doubling string": doubled("x", 80),
        "a doubling unknown string": "A=$(x)\n" + "A=$A$A\n" * 80,
        "doubling alternatives": unknown + "A=$A$A\n" * 15 + "[ -f x ] && A=1",
        "a long unknown name": f"A=${'N' * 100_000}\n" + "A=$A$A\n" * 15 + "echo > $A",
        "many words": doubled("x ", 18) + "x $A",
        "variables and ifs": filled("if [ -f x ]; then A=§; fi\n", many),
        "variables and cases": filled("case $(x) in a) A=1;; b) A=2;; esac\n", many),
        "variables and subshells": filled("(:)\n", many),
        "variables and prefixes": filled("A=1 x\n", many),
        "variables and $#": filled(": $#\n", many),
        "variables and returns": filled("[ -f x ] && return\n", many + "f() {\n", "}; f"),
        "variables and unknown loops": filled("while x; do :; done\n", many),
        "exports and commands": filled("x\n", exports),
        "exports and shells": filled("sh -c :\n", exports),
        "exports and stray flags": filled("--a\n", exports),
        "files and ifs": filled("x && y\n", repeated("echo > f§\n", 2000)),
        "one value in many branches": filled("x && A=1\n", "A=1\n"),
        "a long value in many branches": doubled("x", 15) + filled("x && A+=' y'\n"),
        "defaults": doubled("x ", 14) + filled('[ -z "$B" ] && A+=y\n'),
        "string appends": filled("A+=' --some-flag 1'\n"),
        "array appends": filled("A+=(a b c d e f g h)\n"),
        "appends that are kept": doubled("x", 19) + "f() { local A+=x; x && A+=x; }\n" + "f\n" * 5000,
        "appends to files that are kept": doubled("x", 19) + "echo $A > f\n" + "echo >> f; --a\n" * 5000,
        "array items": filled("A[§]=x\n"),
        "unset array items": filled("A=1\n", "unset " + repeated("A[§] ", 5000) + "\n"),
        "output": filled("echo some words to print\n"),
        "captured output": filled("echo some words to print\n", "{\n", "} > log"),
        "nested loops": looped(":"),
        "a loop over comments": looped("if false; then\n" + "#\n" * 50_000 + "fi"),
        "recursion": "f() { f; f; }; f",
        "a tree of functions": "".join(f"f{n}() {{ f{n + 1}; f{n + 1}; }}\n" for n in range(28)) + "f0",
        "a tree of case arms": "case $(x) in " + "a) :;;& " * 100 + "b) :;; esac",
        "eval": looped("eval 'A=1'"),
        "substitutions": filled("A=$(:)\n"),
        "a script that sources itself": filled("# a comment\n", "source run.sh\n"),
        "many sourced files": filled("source other.sh\n"),
        "missing sourced files": filled(". f§\n"),
        "a file that is sourced in a loop": "echo '#" + "x" * 4100 + "' > f\n" + looped(". f"),
        "a long pipeline": filled("a|", end="a"),
        "a long && chain": filled("a&&", end="a"),
        "many && chains": filled("a&&" * 100 + "a\n"),
        "nested subshells": filled("( ", end=":"),
        "nested defaults": filled("A=" + "${B:-" * 100 + "x" * 2000 + "}" * 100 + "\n"),
        "nested quotes": filled('"$(', "A="),
        "a long test": filled("a -a ", "[ ", "a ]"),
        "a word on many lines": filled("a\\\n"),
        "command prefixes": doubled("time ", 15) + "$A x",
        "long arithmetic": "A=$((" + "1+" * 50_000 + "1))",
        "assignments in arithmetic": "a=1; let " + "a+=1," * 10_000 + "1",
        "powers": filled("A=$((999999999999999999 ** 999999999999 ** 99))\n"),
        "a long name in arithmetic": "let " + "a" * 100_000 + "@",
        "a long loop header": filled("a", "for ((", ";;)); do :; done"),
        "a here-document": filled("\t$A\n", "cat <<-E > f\n", "E"),
        "many here-documents": filled("cat <<E\nE\n"),
        "unclosed here-documents": filled("<<E\n"),
        "patterns that backtrack": doubled("a", 9) + filled("B=${A##" + "*a" * 20 + "§}\n"),
        "long patterns": doubled("[", 16) + "[[ x == $A ]]",
        "patterns with wide ranges": filled("[[ x == [§-\uffef] ]]\n"),
        "many patterns": filled("a§*) ;;\n" * 100 + "esac\ncase b in ", "case b in ", "esac"),
        "a regular expression": doubled("a", 15) + "[[ ${A}b =~ (a+)+$ ]]",
        "replacements": doubled("x", 16) + "A=${A//x/$A}",
        "sed": doubled("x", 16) + 'echo $A | sed "s/x/$A/g"',
        "sed on many lines": doubled("x\n", 15) + 'echo "$A" | sed' + " -e s/x/x/" * 5000,
        "printf widths": filled("A=$(printf %999999999s x)\n"),
        "brace expansion": filled("{1..99999}", "for a in ", "; do :; done"),
        "placeholders": filled("<a> (e.g."),
        "Slurm directives": filled(" a", "#SBATCH"),
        "stray brackets": filled(")"),
        "unclosed arrays": filled("a=("),
        "stray flags": filled("--a\n"),
        "guards": filled("true && exit\n"),
        "many launches": filled(LAUNCH),
        "launches with other flags": "".join(LAUNCH + repeated(f"--f{n}-§ ", 300) for n in range(60)),
        "a formula with many inputs": "gas=1; G=$((64" + "*gas" * 5000 + "))",
    }
    for name, text in before_the_launch.items():
        yield name, text + LAUNCH
    config = LAUNCH + "--deepspeed --deepspeed_config "
    yield "an unfinished pipeline", LAUNCH + "\n" + "a|" * 2000
    yield "an ambiguous parse", filled("`<<<\\\neval ", LAUNCH + "\n", "a")
    yield "short ambiguous parses", "A='" + "a|" * 2000 + "'\n" + looped('eval "$A"') + LAUNCH
    yield "many flags", LAUNCH + repeated("--flag-§ 1 ", 5000)
    yield "too many flags", filled("--f§ ", LAUNCH)
    yield "unknown flags", LAUNCH + repeated("--bf16 $V§ ", 4000)
    yield "alternative flags", unknown + LAUNCH + "--$A" + "x" * 100_000
    yield "a long schedule", filled("1:64 ", LAUNCH + "--step-batch-size-schedule '", "'")
    yield "a long layout", filled("(t)*1", LAUNCH + "--pipeline-model-parallel-layout '", "'")
    yield "a large JSON", "cat <<E > f\n{" + repeated("train§:1\n", 1400) + "}\nE" + config + "f"
    yield "many JSON files", repeated("echo train_batch_size:64 > f§\n", 2000) + config + "$(x)"


def run(command: str, folder: Path) -> Run:
    start = time.perf_counter()
    process = subprocess.Popen(
        [sys.executable, "-m", "dsbatch", *command.split()],
        cwd=folder,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
    )
    with process:
        assert process.stderr
        message = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = code = os.waitstatus_to_exitcode(status)
    is_refused = code == 2 or (code == 1 and message)
    outcome = "CRASHED" if code < 0 or b"Traceback" in message else "refused" if is_refused else "answered"
    return Run(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss // 1024, outcome)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--command", choices=_COMMANDS, default="check")
    parser.add_argument("--only", default="", help="a part of the names of the scripts to run")
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    worst = {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "other.sh").write_text(filled("# a comment\n"))
        for name, text in scripts():
            if arguments.only in name:
                Path(folder, "run.sh").write_text(text, encoding="utf-8")
                runs = [run(_COMMANDS[arguments.command], Path(folder)) for _ in range(arguments.repeats)]
                worst[name] = each = Run(*map(max, zip(*runs, strict=True)))
                print(
                    f"{name}: {each.outcome} in {each.seconds:.2f} s "
                    f"({each.cpu_seconds:.2f} s of CPU time, {each.peak_mib} MiB)",
                    flush=True,
                )
    slowest = max(worst, key=lambda name: worst[name].seconds)
    print(f"The slowest of {len(worst)} scripts is {slowest}, at {worst[slowest].seconds:.2f} s.")


if __name__ == "__main__":
    main()
