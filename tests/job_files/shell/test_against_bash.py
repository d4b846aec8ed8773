"""Each script ends in a launch. The words that dsbatch reads from it must equal those that bash passes."""

import os
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dsbatch.errors import UnreadableError
from dsbatch.job_files.megatron.script import parse_script

LAUNCH = "\npython pretrain_gpt.py "
FORMS = {
    "variable": ("M=4 # eight before\n#M=8", "--micro-batch-size $M"),
    "reassigned": ('M=2; A="--micro-batch-size $M"; M=4', "$A --global-batch-size ${M}0"),
    "defaults": ('M=${M:-"4"}; : ${G:=64}; E=', "--micro-batch-size ${M} -g $G ${E:-1} ${E-2} ${G:+-x $G}"),
    "arithmetic": ("a=3; b=$((a * 5 / 2 + (1 << 2))); ((a += 2)); let c=a**2", "-b $b -a $[a%3] -c $c"),
    "expr": ("a=`expr 6 \\* 4`; b=$(expr $a / 5)", "$a $b $((-7 / 2)) $((010)) $((a > b ? 1 : 2))"),
    "array": ('A=(\n -m 4 # why\n #-p 2\n "-x=a b"\n); A+=(-g "8")', '"${A[@]}" ${A[@]} ${#A[@]} ${A[1]}'),
    "string": ('A=" \\\n  -m 4 \\\n  -g 8\n"; A="-t=2 $A"; A+=" -x"', "$A"),
    "read": ("N=2; read -r -d '' A <<EOF\ntrain\n  --size $N \\\n  --x\nEOF", "$A"),
    "if": ("D=0; if [ $D -eq 1 ]; then B=1; elif [[ $D == 0* && -z $X ]]; then B=2; else B=3; fi", "$B"),
    "case": ("S=8B; case $S in 800M) T=1;; 2B|8B) T=4;; *) T=9;; esac", "$T"),
    "and or": ("A=1; [ $A = 2 ] && B=3 || B=4; false || C=5", "$B $C"),
    "loop": ('for i in 1 2 3; do A="$A $i"; done; n=1; while [ $n -lt 9 ]; do n=$((n*2)); done', "$n"),
    "function": ("f() { local M=$1; G=$((M * 8)); }; M=1; f 4; (M=7)", "$M $G"),
    "substitution": ("A=$(echo 4); P=a/b.c; B=${P##*/}; C=${P%.c}; D=${P//a/x}", "$A $B $C $D '$A' \\$A"),
    "continued": ("M=4", "-a \\\n  -m $M \\\n  2>&1 | cat"),
    "eval": ('M=4; C="python pretrain_gpt.py --micro-batch-size \\$M"; M=8; eval $C; exit', ""),
    "bash -c": ("export C='pretrain_gpt.py --micro-batch-size 2'; bash -c 'python $C -g 4'; exit", ""),
    "path": ("B=small; C=sft; X=a/$B/$C/d; export Y=$B/$C/$B-$C.json; Z+=$B/$C/d", "$X $Y $Z"),
    "two assignments": ("A=1 B=2", "$A $B"),
    "redirected assignment": ("A=$(echo 4) 2>/dev/null", "$A"),
    "declared together": ("A=1; export A=2 B=$A", "$A $B"),
    "integer": ("declare -i N=4; N+=2; declare -i M; M=N*2", "$N $M"),
    "items": ("A=(1 2 3); i=1; A[i]=4; A[2]+=0; A[3]=5; A=8", '"${A[@]}"'),
    "associative": ("declare -A T; k=b; T[a]=1; T[$k]=2", "${T[a]} ${T[b]}"),
    "separators": ("IFS=$'\\n\\t'; A='a b'; B=(c d); C=$(IFS=,; echo \"${B[*]}\")", "$A $C"),
    "outer loop": ("for i in 1 2; do for j in 3 4; do break 2; done; done", "$i $j"),
    "background": ("A=1; A=2 & wait", "$A"),
    "declared in a sourced file": ("echo 'declare M=4' > s.sh; M=1; . ./s.sh", "$M"),
    "case in a substitution": ("A=$(case a in a) echo 4;; esac # it's 4\n)", "$A"),
    "sourced": ("cat > s.sh <<'E'\nM=$((N + 1))\nE\nN=5; source ./s.sh", "$M"),
}


@pytest.fixture(scope="module")
def bash(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bash")
    (folder / "python").write_text("#!/bin/sh\nprintf '%s\\0' \"$@\"\n")
    (folder / "python").chmod(0o755)
    environment = {"PATH": f"{folder}:{os.defpath}"}
    return lambda text: subprocess.run(
        ["bash", "-c", text], cwd=folder, env=environment, capture_output=True, text=True
    ).stdout.split("\0")[:-1]


def passed(text):
    words = [word.chars for word in parse_script("run.sh", text, {}).launches[0].words]
    return words[words.index("pretrain_gpt.py") :]


@pytest.mark.parametrize("name", FORMS)
def test_a_form(bash, name):
    text = LAUNCH.join(FORMS[name])
    assert passed(text) == bash(text)


def joined(parts):
    operators = st.sampled_from(["+", "-", "*", "/", "%", "<", "==", "&&", "||", "&", "|"])
    formula = st.tuples(parts, operators, parts).map(" ".join)
    return formula | formula.map("({})".format)


@given(st.recursive(st.sampled_from(["0", "1", "3", "16", "-5", "a", "$b", "${a}"]), joined, max_leaves=6))
def test_arithmetic_is_right_or_unknown(bash, formula):
    text = f"a=7; b=12{LAUNCH}--micro-batch-size $(( {formula} ))"
    assert passed(text) == (bash(text) or ["pretrain_gpt.py", "--micro-batch-size", "\ufffc"])


@pytest.mark.parametrize(
    "setting",
    [
        "M=$1",
        "M=$(nvidia-smi -L | wc -l)",
        "M=$((SLURM_NNODES * 2))",
        "M=4; if [ -f fast ]; then M=8; fi",
        "M=4; read M",
        "M=4; f() { [ -f fast ] && local M; M=8; }; f",
        "M=4; declare -n R=M; R=8",
        "if [ -f fast ]; then f() { M=8; }; else f() { M=4; }; fi; f",
        "M=4; for f in *.txt; do M=$((M + 1)); done",
        "case $(hostname) in a) M=1;; *) M=2;; esac",
    ],
)
def test_what_only_a_run_would_tell_is_unknown(setting):
    script = parse_script("run.sh", f"#!/bin/bash\n{setting}{LAUNCH}--micro-batch-size $M", {})
    assert script.arguments.values["micro-batch-size"] is None
    assert script.flags["micro-batch-size"].mark.line == 2


def test_a_job_file_whose_path_has_two_variables(cli, write, tmp_path):
    (tmp_path / "jobs/small/sft").mkdir(parents=True)
    settings = "model_name_or_path: m\nper_device_train_batch_size: 4\ngradient_accumulation_steps: 2\n"
    write(settings, "jobs/small/sft/job.yaml")
    launch = "accelerate launch --num_processes 8 train.py --config $JOB"
    write(f"SIZE=small\nKIND=sft\nJOB=jobs/$SIZE/$KIND/job.yaml\n{launch}\n", "run.sh")
    result = cli("check", "run.sh")
    assert result.returncode == 0 and "global batch 64" in result.stdout


def test_nothing_is_run(tmp_path):
    made = tmp_path / "made"
    passed(
        f"touch {made}; echo 1 > {made}; A=$(touch {made}); eval touch {made}{LAUNCH}$((a[`touch {made}`]))"
    )
    assert not made.exists()


@pytest.mark.parametrize(
    "text",
    [
        "f() { f; }; f",
        "A=xx\n" + "A=$A$A\n" * 60,
        "(" * 1000 + ":" + " )" * 1000,
        "A=" + "${B:-" * 3000 + "}" * 3000,
        "# a comment\n" * 30_000,
    ],
    ids=["recursion", "doubling", "subshells", "defaults", "length"],
)
def test_past_the_limits(text):
    with pytest.raises(UnreadableError, match=r"run\.sh.*(limit|bash)"):
        passed(text + LAUNCH)
