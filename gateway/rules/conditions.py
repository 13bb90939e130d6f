"""CEL expressions. A condition evaluates to true, to false, or to None when it cannot be evaluated."""

import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from functools import cache, cached_property
from typing import Any

from cel_expr_python import cel
from cel_expr_python.ext import ext_optional, ext_strings
from msgspec import Struct

from gateway.protocol.jsonrpc import Result, RpcError, encode, opened, too_deep
from gateway.rules import functions
from gateway.rules.callers import Caller


class Facts(Struct, gc=False):
    """All that a condition may read."""

    caller: Caller
    server: str
    name: str
    args: dict[str, Any]
    now: float
    labels: tuple[str, ...] | None = None  # None: not known, so a condition that reads them cannot be evaluated
    answers: dict[str, bool] | None = None  # by decision service; one that failed is missing


_NUL = rb"\u0000"  # in JSON, unless that backslash is the second of a pair
_BACKSLASH = _NUL[0]  # one byte is found many times faster
_T = cel.Type
_TEXTS, _OBJECT = _T.List(_T.STRING), _T.Map(_T.STRING, _T.DYN)
# Declaring `caller.id` rather than `caller` lets the compiler catch `caller.gruops`.
_VARIABLES: dict[str, tuple[Any, Callable[[Facts], Any]]] = {
    "caller.id": (_T.STRING, lambda facts: facts.caller.id),
    "caller.groups": (_TEXTS, lambda facts: list(facts.caller.groups)),
    "caller.scopes": (_TEXTS, lambda facts: list(facts.caller.scopes)),
    "caller.claims": (_OBJECT, lambda facts: dict(facts.caller.claims)),
    "caller.labels": (_TEXTS, lambda facts: list(facts.labels or ())),
    "server": (_T.STRING, lambda facts: facts.server),
    "name": (_T.STRING, lambda facts: facts.name),
    "now": (_T.TIMESTAMP, lambda facts: datetime.fromtimestamp(facts.now, UTC)),
}
_QUOTED = r"""(?:"([^"\\]*)"|'([^'\\]*)')"""
_MENTION = rf"\b(?:\s*\.\??\s*(\w+)\b(?!\s*\()|\s*\[\??\s*{_QUOTED}\s*\])?"
# `.key`, `["key"]` or `"key" in`. The last branch steps over other strings, where a dot selects nothing.
_KEY = re.compile(
    rf"(?<!\bcaller)\.\??\s*([A-Za-z_]\w*)\b(?!\s*\()|\[\??\s*{_QUOTED}\s*\]|{_QUOTED}\s*in\b"
    r"""|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'"""
)
_PATTERN = re.compile(r"""\.matches\(\s*(r?"(?:[^"\\]|\\.)*"|r?'(?:[^'\\]|\\.)*')\s*\)""")
_FOLDER = re.compile(rf"\.within\(\s*{_QUOTED}\s*\)")


@cache
def _environment(readable: tuple[str, ...]) -> Any:
    def method(impl: Callable[..., Any], returns: Any, arity: int) -> Any:
        overload = cel.Overload(impl.__name__, returns, [_T.STRING] * arity, is_member=True, impl=impl)
        return cel.FunctionDecl(impl.__name__, [overload])

    return cel.NewEnv(
        variables={name: _VARIABLES[name][0] if name in _VARIABLES else _OBJECT for name in readable},
        extensions=[ext_strings.ExtStrings(), ext_optional.ExtOptional()],
        functions=[method(functions.within, _T.BOOL, 2), method(functions.host, _T.STRING, 1)],
    )


class Expression:
    """Compiled when the policy loads; a mistake raises ValueError with a sentence for the author."""

    NOUN, EXAMPLE = "condition", "args.n <= 5"
    _TYPES: tuple[str, ...] = ("BOOL", "DYN")
    _OTHERWISE = "a condition must be true or false; compare the value with something"
    _ALSO_READS: tuple[str, ...] = ()

    def __init__(self, source: str, *, with_args: bool = True, with_labels: bool = False) -> None:
        self.source = source
        names = [name for name in _VARIABLES if with_labels or name != "caller.labels"]
        self._program = _compile(source, (*self._ALSO_READS, *["args"] * with_args, *names))
        if self._program.return_type().name() not in self._TYPES:
            raise ValueError(self._OTHERWISE)
        # Handing a value to CEL copies it, so an expression gets only what its text mentions.
        self._variables = [
            (name, _VARIABLES[name][1])
            for name in names
            if all(re.search(rf"\b{word}\b", source) for word in name.split("."))
        ]
        self._arguments = _mentioned("args", source)
        keys = {"".join(groups) for groups in _KEY.findall(source) if self._arguments != frozenset()}
        self.keys = frozenset(keys - {""})
        self.reads_time = any(name == "now" for name, _ in self._variables)
        self.reads_labels = any(name == "caller.labels" for name, _ in self._variables)

    def arguments_read(self, args: dict[str, Any]) -> dict[str, Any]:
        if self._arguments is None or self._arguments.issuperset(args):
            return args
        return {key: args[key] for key in self._arguments if key in args}

    def value(self, facts: Facts, result: Result | None = None) -> Any:
        """Whatever it gives. A failure is None, or an error that is no number or boolean."""
        if self.reads_labels and facts.labels is None:
            return None
        data = {"args": self.arguments_read(facts.args)}
        for name, read in self._variables:
            data[name] = read(facts)
        if result is not None:
            data["result"] = result
        try:
            # The runtime cuts text at a NUL, so it would judge something other than what is sent.
            encoded = encode(data)
            if _BACKSLASH in encoded and _NUL in encoded and _NUL in encoded.replace(b"\\\\", b""):
                return None
            # It also recurses without a limit, and would end the process.
            if too_deep(data, encoded):
                return None
            return self._program.eval(None, data).value()
        except RuntimeError, UnicodeError:
            return None


class Condition(Expression):
    def evaluate(self, facts: Facts) -> bool | None:
        value = self.value(facts)
        return value if value is True or value is False else None


class Amount(Expression):
    NOUN, EXAMPLE = "sum", "args.amount"
    _TYPES, _OTHERWISE = ("INT", "UINT", "DOUBLE", "DYN"), "it must give a number"


class Expectation(Expression):
    NOUN, EXAMPLE = "expectation", 'result.structuredContent.status == "done"'
    _ALSO_READS = ("result",)

    @cached_property
    def _parts(self) -> frozenset[str] | None:
        return _mentioned("result", self.source)

    def holds_for(self, facts: Facts, result: Result) -> bool | None:
        try:
            read = {key: opened(part) for key, part in result.items() if self._parts is None or key in self._parts}
        except RpcError:
            return None
        # A server need not say that nothing went wrong.
        value = self.value(facts, {"isError": False} | read)
        return value if value is True or value is False else None


def _mentioned(variable: str, source: str) -> frozenset[str] | None:
    """The keys of a variable that the text selects. None if it uses the variable whole."""
    mentions = ["".join(groups) for groups in re.findall(rf"\b{variable}{_MENTION}", source)]
    return frozenset(mentions) if all(mentions) else None


def _compile(source: str, readable: tuple[str, ...]) -> Any:
    environment = _environment(readable)
    try:
        program = environment.compile(source)
    except RuntimeError as error:
        found = re.search(r"<input>:-?\d+:(-?\d+): (.*)", str(error))
        reason = f"{found[2]} (column {found[1]})" if found else str(error).partition("\n")[0]
        if "undeclared reference" in reason:
            reason = reason.replace(" (in container '')", "") + f"; this condition can read {', '.join(readable)}"
        raise ValueError(reason) from None
    for mistake in _certain_failures(source, environment):
        raise ValueError(mistake)
    return program


def _certain_failures(source: str, environment: Any) -> Iterator[str]:
    """Mistakes that the compiler accepts and that would then fail on every call."""
    for pattern in _PATTERN.findall(source):
        if not isinstance(environment.compile(f"''.matches({pattern})").eval().value(), bool):
            yield f"{pattern} is not a valid RE2 pattern"
    for groups in _FOLDER.findall(source):
        if not "".join(groups).startswith("/"):
            yield 'within() needs an absolute folder, such as "/srv/work"'
