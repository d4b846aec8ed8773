"""Random scripts of assignments that end in a launch, for `test_fuzz.py`. They start no other program."""

import random
import re

NAMES = "ABCD"
START = "A=small; B='x y'; C=(p 'q r'); D=; N=3; M=10\n"
"""Every variable is set, as dsbatch takes one that is not to come from the environment."""

# In a template, `<rule>` is one of the rule's choices, and `<name>` a variable.
_GRAMMAR = {
    "name": [*NAMES],
    "counter": ["N", "M"],
    "number": ["0", "1", "2", "8", "16", "010"],
    "literal": [
        *("a", "jobs", "job.yaml", "4", "08", "-x", "--lr", "1e-5", "é", "if", "in", "done", "k=v", "a#b"),
        *("/", "/", "/", "-", "_", ".", ":", ",", "=", "+", "@", "%", "^", "]", "{}", "a~", "a!"),
    ],
    "variable": ["$<name>", "$<name>", "${<name>}", "$<counter>"],
    "expansion": [
        *("${<name>:-<inner>}", "${<name>-<inner>}", "${<name>:+<inner>}", "${<name>+<inner>}"),
        *("${<name>:=<inner>}", "${<name>#*/}", "${<name>##*/}", "${<name>%/*}", "${<name>%%.*}"),
        *("${<name>#<variable>}", "${<name>%[!a]}", "${<name>%[^a]}", "${<name>#[[:alpha:]]}"),
        *("${<name>/a/<inner>}", "${<name>// /_}", "${<name>//a}", "${<name>^^}", "${<name>,,}"),
        *("${#<name>}", "${<name>:1:2}", "${<name>[<index>]}", "${<name>[@]}", "${<name>[*]}"),
        *("${#<name>[@]}", "${<name>[@]:-<inner>}", "${<name>[@]+<inner>}", "${<name>[@]:1}"),
        *("$((<formula>))", "$[<formula>]", "$(echo <word>)", "`echo <variable>`", '$(echo "<quoted>")'),
        *("$(echo -n -e <variable>)", '$(dirname "<quoted>")', '$(basename "<quoted>")', "$1", "${2}"),
        *("$@", "$*", "$#", "${1:-<inner>}", "$(<simple>; echo <variable>)", "$(expr $N + 1)"),
    ],
    "index": ["0", "1", "2", "N", "$N", "-1", "N-2"],
    "formula": [
        *("N", "$M", "<number>", "N * <number>", "($N + M) / 2", "M % 3", "N++", "M += 2", "N << 1"),
        *("N > 2 ? M : 1", "-N ** 2", "M - -N", "N<M", "M <<= 1"),
    ],
    "inner": ["", "a", "a b", "<variable>", '"<variable>"', "'s t'", "a/<variable>/b", '""', "a\\ b"],
    "quoted": ["<literal>", "<variable>", "<expansion>", "<quoted> <quoted>", "<quoted><quoted>", "<odd>"],
    "odd": ['\\"', "\\$A", "'", "\\\\", "\\n", " # ", "\n", "\\\n", ";", "(", "$/", "", "  "],
    "part": [
        *("<literal>", "<literal>", "<variable>", "<variable>", "<variable>/", "<expansion>", '"<quoted>"'),
        *('"<quoted>"', "'$A b'", "<rare part>"),
    ],
    "rare part": [
        *("''", "'\"'", "\\ ", "\\$A", "\\'", "a\\\nb", "$'a\\tb'", "$'it\\'s'", '$"a"', "{a,b}", "{1..3}"),
        *("~/", ":~/", "\\;", "'#'"),
    ],
    "word": ["<part>", "<part>", "<part><part>", "<part><word>", "a/<variable>/<variable>/<part>"],
    "words": ["<word>", "<word> <word>", "<word> \\\n  <words>", '"${<name>[@]}"', '"$@"'],
    "items": ["", "<words>", "<words>", "\n <word> # it's\n <word>\n", "[1]=<word>", "a [3]=b"],
    "scalar": ["<name>=<word>", "<name>=<word>", "<name>=<word>", "<name>+=<word>", "<name>="],
    "assignment": [
        *("<scalar>", "<scalar>", "<scalar>", "<scalar>", "<name>=(<items>)", "<name>+=(<items>)"),
        *("<name>[<index>]=<word>", "<name>[<index>]+=<word>", "<counter>=$((<formula>))"),
    ],
    "declarer": [
        *("export", "export", "export", "declare", "declare", "typeset", "declare -x", "declare -g"),
        *("declare -a", "local", "<rare declarer>"),
    ],
    "array declarer": ["export", "declare", "declare -a", "declare -g", "local"],
    "rare declarer": [
        *("declare -l", "declare -u", "declare +x", "export -n", "readonly", "declare -r", "export --"),
        *("builtin export", "command export", "\\export", "<scalar> export"),
    ],
    "simple": [
        *("<assignment>", "<assignment>", "<assignment>", "<assignment>", "<assignment> <assignment>"),
        *("<declarer> <scalar>", "<declarer> <scalar> <scalar>", "<array declarer> <name>=(<items>)"),
        *("<declarer> <name>", '<declarer> "<name>=<quoted>"', "<scalar> true", ": <words>", "<rare simple>"),
        "<rare simple>",
    ],
    "rare simple": [
        *("unset <name>", "unset -v <name>", "unset -f <name>", "unset '<name>[1]'", "set -- <words>"),
        *("set a <words>", "shift", "shift 2", "set -a", "set +a", "set -o allexport", "((<formula>))"),
        *("let N+=1", "declare -i N", "declare -i M=N+1", "<counter>+=2", "<counter>=2*3", "IFS=,", "IFS=/"),
        *("IFS=$'\\n\\t'", "IFS=", "unset IFS", "read <name> <<< <word>", "read -a <name> <<< <word>"),
        *("printf -v <name> %s <word>", "eval '<name>=$<name>/$<name>/x'", "<scalar> >/dev/null"),
        *("declare -n R=<name>; R=<word>", "declare -A T=([k]=<word>); <name>=${T[k]}", "<scalar> $NOTHING"),
        *("<scalar> eval '<name>=$<name>'", "declare -A U; U[a]=<word>; U[b]=1; <name>=${U[a]}"),
    ],
    "test": [
        *("true", "false", '[ -n "<quoted>" ]', '[ -z "<variable>" ]', '[ "<variable>" = "<quoted>" ]'),
        *("[[ <variable> == <word> ]]", "[[ <variable> != s* && -n <variable> ]]", "[ $N -gt <number> ]"),
        *("[ -d / ]", "[ -d /nowhere ]", "((<formula>))", "! <test>", "[[ -v <name> ]]", "[ -n <variable> ]"),
        *("[ <variable> = small ]", 'test "<variable>"'),
    ],
    "statement": [*["<simple>"] * 3, "<simple>", "<compound>", "<compound>"],
    "body": ["<simple>", "<simple>; <simple>", "<statement>\n<statement>"],
    "jump": ["break", "continue", "break 2", "continue 2", ":"],
    "compound": [
        *("if <test>; then <body>; fi", "if <test>\nthen\n<body>\nelse\n<body>\nfi", "<test> && <simple>"),
        *("<test> || <simple>", "<test> && <simple> || <simple>", "{ <body>; }", "( <body> )"),
        *("for <name> in <words>; do <body>; done", "<simple> | cat", "<simple> & wait", "# it's <literal>"),
        "case <word> in small|a*) <body>;; '') <body>;; *) <body>;; esac",
        "for i in 1 2; do for j in 3 4; do <simple>; <test> && <jump>; done; <simple>; done",
        "for ((i = 0; i < 2; i++)); do <body>; done",
        "w=0; while [ $w -lt 2 ]; do w=$((w + 1)); <body>; done",
        *("f() { <body>; }; f <words>", "function g {\nlocal <scalar>\n<body>\n}\n<scalar> g"),
        "h() { <simple>; <test> && return 1; <simple>; }; h || <simple>",
        "if <test>; then k() { <body>; }; else k() { <body>; }; fi; k",
        "cat > part.sh <<'END'\n<simple>\nEND\n. ./part.sh",
        "{ <name>=$(cat <<END\n  a/<variable>/<variable> it's\nEND\n); }",
        "{ read -r -d '' <name> <<-END\n\ta <variable> \"b\"\n\tEND\n}",
    ],
    "arguments": ['"$A" "$B" "${C[@]}" "$D" $N $M', "$A $B $C $D", "--x <words> --y=<word>"],
    "launch": [
        *("python train.py <arguments>", "python train.py <arguments> <words>"),
        *("<scalar> python train.py <arguments>", "<scalar> \\\n<scalar> python train.py <arguments>"),
        *("python train.py <arguments> 2>&1 | cat", "python train.py 2>/dev/null <arguments> # <literal>"),
        *("<scalar> exec python train.py <arguments>", "2>/dev/null python train.py <arguments>"),
        "export A B C D; <scalar> bash -c 'python train.py $A \"$B\" $1' zero <word>",
        'export A B C D; env A="<variable>/" bash -c \'python train.py "$A"\'',
        'run() { python train.py "$@"; }; <scalar> run <words>',
    ],
}


def drawn_script(seed: str) -> str:
    generator = random.Random(seed)

    def filled(template: str) -> str:
        return re.sub(r"<([a-z ]+)>", lambda match: filled(generator.choice(_GRAMMAR[match[1]])), template)

    lines = "<statement>\n" * generator.randint(1, 4)
    return f"{START}set -- one 't w o'\n{filled(lines + '<launch>')}\n"
