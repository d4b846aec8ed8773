"""Simple commands: assignments, built-ins, functions, redirections, and scripts inside scripts."""

import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path

from tree_sitter import Node

from dsbatch.errors import UnreadableError
from dsbatch.job_files.shell import conditions, folders, parameters, slurm, tools
from dsbatch.job_files.shell.arithmetic import assigned_names
from dsbatch.job_files.shell.assignments import DECLARERS, Assigner
from dsbatch.job_files.shell.budget import COPIED_PER_UNIT, WorkBudget
from dsbatch.job_files.shell.interpreter import Interpreter
from dsbatch.job_files.shell.state import ARGUMENTS, TRUE, UNKNOWN, Call, Function, State, Truth
from dsbatch.job_files.shell.syntax import MAX_CHARS, marked
from dsbatch.job_files.shell.text import GAP, Gap, Mark, Text, joined
from dsbatch.job_files.syntax.reading import MAX_BYTES, read_text

_SHELLS = {"bash", "sh", "zsh", "sbatch"}
_PRINTERS = {"echo", "printf", "cat", "tee", "sed", "dirname", "basename", "realpath", "readlink", "grep"}
_PREFIXES = ("time", "exec", "command", "builtin", "nohup")


class Commands:
    def __init__(self, flow: Interpreter) -> None:
        self._flow, self._assigner = flow, Assigner(flow)
        self._wrappers: list[Text] = []
        self._folder = Path()

    def start(self, name: str, content: str, environment: Mapping[str, str]) -> None:
        self._folder, text = Path(name).parent, marked(name, content, self._flow.budget)
        allocation = slurm.environment(slurm.directives(text, self._flow.budget), {})
        given = {key: Text.of(value, Mark("--env", 0)) for key, value in environment.items()}
        self._run_script(text, name, allocation | given, None)

    def run(self, node: Node) -> Truth:
        flow = self._flow
        match node.type:
            case "function_definition":
                name = flow.source.raw(node.named_children[0]).chars
                flow.state.functions[name] = ((flow.source, node.children_by_field_name("body")[0]),)
            case "redirected_statement":
                body = next(iter(node.children_by_field_name("body")), None)
                return self._redirected(body, [each for each in node.named_children if each != body])
            case "command":
                return self._command(node, ())
            case _:
                return self._assigner.run(node)
        return TRUE

    def _redirected(self, body: Node | None, redirects: Sequence[Node]) -> Truth:
        """Run a statement with its redirections.

        tree-sitter attaches a redirection to a whole list or pipeline, although it applies to the last
        command only. It also nests the rest of a line under that line's here-document.
        """
        flow = self._flow
        flow.budget.spend(sum(30 + 3 * each.child_count for each in (body, *redirects) if each))
        if body and body.type in ("list", "pipeline"):
            *earlier, last = body.named_children
            final = partial(self._redirected, last, redirects)
            if body.type == "list":
                return flow.chain(flow.run(earlier[0]), body, final)
            return flow.pipe([*(partial(flow.run, each) for each in earlier), final])
        heredoc = next((each for each in redirects if each.type == "heredoc_redirect"), None)
        inner = heredoc.named_children if heredoc else []
        own = partial(self._with_streams, body, [*redirects, *inner])
        if rest := next((each for each in inner if each.type == "pipeline"), None):
            return flow.pipe([own, *(partial(flow.run, each) for each in rest.named_children)])
        if heredoc and (right := heredoc.child_by_field_name("right")):
            return flow.chain(own(), heredoc, partial(flow.run, right))
        return own()

    def _with_streams(self, body: Node | None, redirects: Sequence[Node]) -> Truth:
        flow, extra, target, appends = self._flow, [], None, False
        stdin, output = flow.stdin, flow.state.output
        for redirect in redirects:
            symbol = next((child.type for child in redirect.children if not child.is_named), "")
            if redirect.type == "heredoc_redirect":
                flow.stdin = self._heredoc(redirect)
            elif redirect.type == "herestring_redirect":
                flow.stdin = None
                self._forget_assigned(flow.source.raw(redirect), flow.source.mark(redirect))
            elif redirect.type == "file_redirect" and (
                destinations := redirect.children_by_field_name("destination")
            ):
                extra += destinations[1:]
                if symbol == "<":
                    flow.stdin = None
                elif not redirect.child_by_field_name("descriptor"):
                    target = flow.words.whole(flow.source.raw(destinations[0]))
                    appends = symbol.endswith(">>")
        flow.state.output = Text()
        if body and extra and body.type == "command":
            truth = self._command(body, extra)
        else:
            truth = flow.run(body) if body else TRUE
        made, flow.stdin, flow.state.output = flow.state.output, stdin, output
        if target:
            self._write(target, made, appends=appends)
        else:
            flow.state.emit(made)
        return truth

    def _heredoc(self, node: Node) -> Text:
        flow, parts = self._flow, {child.type: child for child in node.children}
        if not {"heredoc_body", "heredoc_end"} <= parts.keys():
            return Text()
        text = flow.source.text[parts["heredoc_body"].start_byte : parts["heredoc_end"].start_byte]
        flow.budget.spend(20 * text.chars.count("\n\t"))
        text = text.replaced(r"(?m)^\t+", Text()) if "<<-" in parts else text
        is_quoted = re.search(r"""['"\\]""", flow.source.raw(parts["heredoc_start"]).chars)
        return text if is_quoted else flow.words.whole(text, "<<")

    def _command(self, node: Node, extra: Sequence[Node]) -> Truth:
        flow, mark = self._flow, self._flow.source.mark(node)
        parts = (*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *extra)
        flow.budget.spend(15 * len(parts))
        fields = [field for part in parts for field in flow.words.grouped(flow.source.raw(part), splits=True)]
        words = [joined(text for text, _ in field) for field in fields]
        assignments = [child for child in node.children if child.type == "variable_assignment"]
        for child in node.children:
            if child.type == "herestring_redirect":
                self._forget_assigned(flow.source.raw(child), mark)
        if not words:
            for assignment in assignments:
                self._assigner.run(assignment)
            return UNKNOWN
        first = next((index for index, word in enumerate(words) if word.chars not in _PREFIXES), -1)
        name = words[first].chars
        if name in ("test", "[") and name not in flow.state.functions:
            operands = fields[first + 1 : -1 if name == "[" else None]
            return conditions.test(operands, flow.state, is_double=False)
        shadowed = self._assigner.assign_for_command(assignments)
        flow.variables.prefixes.append(shadowed)
        truth = self._dispatch(words[first:], mark)
        flow.variables.restore(flow.variables.prefixes.pop())
        # `A=1 export A` keeps the value, and so does `A=1 $B` if B is empty.
        if name in DECLARERS or not "".join(word.chars for word in words).strip(GAP):
            for variable in shadowed:
                flow.variables.forget(variable, parameters.UNSUPPORTED, mark)
                flow.variables.add_attributes(variable, ["x?"])
        return truth

    def _forget_assigned(self, raw: Text, mark: Mark) -> None:
        """For a word that is not expanded: the variables that `${A:=1}` or `$((A++))` in it may set."""
        self._flow.budget.spend(4 * len(raw))
        names = assigned_names(raw.chars) if re.search(r"\$(\(\(|\[)", raw.chars) else []
        for name in (*names, *re.findall(r"\$\{(\w+):?=", raw.chars)):
            self._flow.variables.forget(name, parameters.UNSUPPORTED, mark)

    def _call(self, definitions: Sequence[Function], arguments: list[Text], mark: Mark) -> Truth:
        flow, (source, body), *others = self._flow, *definitions
        if others:
            first = partial(self._call, definitions[:1], arguments, mark)
            return flow.either(first, partial(self._call, others, arguments, mark), mark)
        loop_depth, flow.loop_depth = flow.loop_depth, 0
        with (
            flow.variables.function_scope(mark),
            flow.variables.arguments(arguments),
            flow.catching("return"),
        ):
            truth = flow.run_in(source, [body])
        flow.loop_depth = loop_depth
        return truth if truth.value is None else UNKNOWN

    def _dispatch(self, words: list[Text], mark: Mark) -> Truth:
        flow, state, name, rest = self._flow, self._flow.state, words[0].chars, words[1:]
        flow.budget.spend(100 + 10 * len(words))
        if definitions := state.functions.get(name):
            return self._call(definitions, rest, mark)
        if name in ("cd", "pushd", "popd"):
            folders.change(state, name, rest, mark)
        match name:
            case ":" | "true" | "false":
                return Truth(name != "false", words[0].default)
            case "exit" | "return":
                state.ended = name
            case "break" | "continue":
                levels = int(rest[0].chars) if rest and re.fullmatch("[1-9]", rest[0].chars) else 1
                state.ended = "break " * (min(levels, flow.loop_depth) - 1) + name
            case "eval":
                if (text := joined(rest, " ")) and len(text.gaps) == len(text):
                    flow.trace.unread.append(mark)
                return flow.run_text(text)
            case "source" | "." if rest:
                return self._source(rest, mark)
            case "cd" if rest:
                here = joined(parameters.read(state, "PWD", mark))
                state.variables["PWD"] = (
                    rest[-1] if rest[-1].chars.startswith("/") else joined([here, rest[-1]], "/"),
                )
            case "pwd":
                state.emit(joined(parameters.read(state, "PWD", mark)))
            case _ if (outcome := self._assigner.built_in(name, rest, mark)) is not None:
                return outcome
            case _ if name in _PRINTERS:
                return self._print(name, rest, mark)
            case _:
                self._program(words, mark)
                flow.state.emit(tools.unknown_output(name, mark))
                return UNKNOWN
        return TRUE

    def _print(self, name: str, words: list[Text], mark: Mark) -> Truth:
        flow = self._flow
        made = tools.output(name, words, flow.stdin, self.read, mark, flow.budget)
        text = tools.unknown_output(name, mark) if made is None else made
        flow.budget.spend_on([text])
        flow.state.emit(text)
        options = {word.chars[:2] for word in words}
        if name == "tee" and words:
            self._write(words[-1], text, appends="-a" in options)
        elif name == "sed" and options & {"-i", "--"}:
            self._write(words[-1], text, appends=False)
        return TRUE if name == "echo" else UNKNOWN

    def _source(self, words: list[Text], mark: Mark) -> Truth:
        flow, text = self._flow, self.read(words[0])
        if not text:
            flow.trace.unread.append(mark)
            return UNKNOWN
        outer, unparsed = flow.state.variables["BASH_SOURCE"], len(flow.trace.unparsed)
        flow.state.variables["BASH_SOURCE"] = (Text.of(str(Path(text.marks[0].file).absolute()), mark),)
        with flow.variables.arguments(words[1:]) if words[1:] else nullcontext(), flow.catching("return"):
            flow.run_text(text)
        flow.state.variables["BASH_SOURCE"] = outer
        if flow.trace.unparsed[unparsed:]:
            del flow.trace.unparsed[unparsed:]
            flow.trace.unread.append(mark)
        return TRUE

    def _program(self, words: list[Text], mark: Mark) -> None:
        """Record a call of an external program, or interpret the shell script that the program is given."""
        flow, state = self._flow, self._flow.state
        flow.budget.spend_on([*self._wrappers, *words], each=30)
        names = [posixpath.basename(word.chars) for word in words]
        shell = next((index for index, name in enumerate(names) if name in _SHELLS), len(names))
        script, arguments, index = None, [], 0
        for index, word in enumerate(words):
            is_code = shell < index and re.fullmatch("-[a-z]*c|--wrap", names[index - 1])
            if is_code or re.search(r"\.py\s+--", word.chars):
                script = word.replaced("^--wrap=", Text())
                arguments = words[index + 2 :] if is_code else []
            elif (not index or shell < index) and re.search(r"\.(sh|slurm|sbatch)$", word.chars):
                script, arguments = self.read(word), words[index + 1 :]
                flow.budget.spend(len(arguments) // COPIED_PER_UNIT)
            if script:
                break
        if not script and (_SHELLS | {"ssh"}) & set(names):
            script, index = flow.stdin, len(words)
        if not script:
            if flow.trace.is_launch(call := Call([*self._wrappers, *words], mark, {}, {})):
                flow.budget.spend_on(call.words, each=60)  # For reading its flags later.
                flow.budget.spend(200 + len(state.files))
                folder = folders.current(state)
                environment = flow.variables.environment()
                flow.trace.calls.append(Call(call.words, mark, environment, dict(state.files), folder))
            return
        environment = flow.variables.environment()
        for word in words[:index]:  # As after `env`.
            if assignment := re.match(r"([A-Za-z_]\w*)=", word.chars):
                environment[assignment[1]] = word[assignment.end() :]
        if "sbatch" in names[:index]:
            options = [*slurm.directives(script, flow.budget), *words[:index]]
            environment |= slurm.environment(options, environment)
        outer, self._wrappers = self._wrappers, [*self._wrappers, *words[:index] * ("sbatch" not in names)]
        flow.in_subshell(partial(self._run_script, script, script.marks[0].file, environment, arguments))
        self._wrappers = outer

    def _run_script(
        self, text: Text, name: str, environment: Mapping[str, Text], arguments: list[Text] | None
    ) -> Truth:
        path = Text.of(str(Path(name).absolute()), Mark(name, 1))
        variables = {key: (value,) for key, value in {**environment, "0": path, "BASH_SOURCE": path}.items()}
        exported, outer = dict.fromkeys(environment, frozenset("x")), self._flow.state
        self._flow.state = State(self._flow.budget, {**variables}, exported, outer.functions, outer.files)
        folder = outer.scalar(folders.STACK) or Text.of(".", Mark(name, 1))
        self._flow.state.variables[folders.STACK] = (folder,)
        self._flow.variables.locals = []
        if arguments is not None:
            self._flow.state.variables[ARGUMENTS] = tuple(arguments)
        return self._flow.run_text(text)

    def _write(self, path: Text, content: Text, *, appends: bool) -> None:
        files, key = self._flow.state.files, path_key(path)
        if appends and path:
            earlier = Text.unknown(Gap("opaque", "it is appended to an existing file"), path.marks[0])
            content = files.get(key, earlier) + content
        self._flow.budget.spend(30 + len(content) // COPIED_PER_UNIT)
        files[key] = content

    def read(self, path: Text) -> Text | None:
        """The content of a file that the script has written, or else of the file on disk."""
        flow = self._flow
        if written := flow.state.files.get(path_key(path)):
            return written
        if saved := read_beside(self._folder, path, flow.budget):
            flow.trace.files_read.add(saved.marks[0].file)
        return saved


def path_key(path: Text) -> str:
    return posixpath.normpath(path.key)


def read_beside(folder: Path, path: Text, budget: WorkBudget) -> Text | None:
    """Read a file from disk. A relative path is tried next to the script, then in the working directory."""
    name = path.chars
    if name.startswith(GAP) and (gap := path.marks[0].gap) and gap.name == "PWD":
        name = "." + name[1:]
    for candidate in (folder / name, Path(name)) if GAP not in name else ():
        budget.spend(150)
        try:
            size = candidate.stat().st_size if candidate.is_file() else 0
            budget.spent += min(size, MAX_BYTES) // 64  # `spend` would raise into the handler below.
            content = read_text(str(candidate), "")[0] if size else ""
        except (OSError, ValueError, UnreadableError):
            continue
        if 0 < len(content) <= MAX_CHARS:
            budget.spend(3 * len(content))
            return marked(posixpath.normpath(candidate), content, budget)
    return None
