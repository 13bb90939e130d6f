"""Rules, and the index that finds those that bear on a call. Their order never matters."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Literal, NoReturn

from msgspec import Struct

from gateway.protocol import uris
from gateway.protocol.globs import Glob
from gateway.rules.callers import EVERYONE
from gateway.rules.conditions import Condition, Expectation, Expression, Facts
from gateway.rules.limits import Limit
from gateway.rules.masks import Mask
from gateway.rules.terms import Terms

Kind = Literal["tools", "prompts", "resources"]
Effect = Literal["show", "hide", "allow", "deny", "hold", "limit", "label", "check", "reveal"]
_RESTRICTIVE = ("hide", "deny", "hold", "limit", "label", "check")
LONGEST_CACHED_NAME = 512
MOST_CACHED = 32_768


class Target:
    """One `server/name` pattern. In a resource pattern, a template's `{id}` stands for `*`."""

    def __init__(self, kind: Kind, pattern: str) -> None:
        server, _, name = ("*/*" if pattern == "*" else pattern).partition("/")
        if not (server and name):
            raise ValueError(f"{pattern!r} must be server/name")
        self.kind, self.pattern, self.server = kind, pattern, Glob(server)
        self.name = Glob(uris.as_glob(name) if kind == "resources" else name)
        self._loose = Glob(uris.loosely(self.name.pattern))

    def matches(self, name: str, *, loosely: bool = False) -> bool:
        if self.name.matches(name):
            return True
        return loosely and self.kind == "resources" and any(map(self._loose.matches, uris.loose_spellings(name)))


@dataclass(frozen=True, slots=True, eq=False)
class Rule:
    id: str
    effect: Effect
    targets: tuple[Target, ...]
    who: frozenset[str] = frozenset({EVERYONE})
    when: Condition | None = None
    message: str | None = None
    terms: Terms | None = None  # on `hold` rules
    arguments: frozenset[str] = frozenset()  # on `reveal` rules; "*" means all
    trial: bool = False  # a `deny` or `hold` that is recorded and not enforced
    ask: str | None = None  # the decision service that has the last word on whether the rule matches
    limit: Limit | None = None  # on `limit` rules
    lasts: float = 0  # on `label` rules, in seconds
    mask: Mask | None = None  # on `check` rules, as is `expect`
    expect: Expectation | None = None
    at: str = ""  # file:line
    # What it reads of the arguments, whose keys must then be unambiguous. A rule on trial refuses nothing.
    reading: tuple[Expression, ...] = field(init=False)

    def __post_init__(self) -> None:
        reading = (e for e in self.expressions if e.keys and not (self.trial or e is self.expect))
        object.__setattr__(self, "reading", tuple(reading))

    @property
    def expressions(self) -> list[Expression]:
        return [found for found in (self.when, self.limit and self.limit.sum, self.expect) if found]


class Matches(Struct, gc=False):
    """The rules that match a call, and those whose condition could not be evaluated."""

    granting: list[Rule]
    restricting: list[Rule]
    failed: list[Rule]
    tried: list[Rule]  # would be restricting, were they not on trial

    def __bool__(self) -> NoReturn:
        raise TypeError("look at the lists; a denial must never look true")


def match(rules: Sequence[Rule], facts: Facts) -> Matches:
    """Evaluate selected rules. A failure grants nothing: it counts for a restriction and against a grant."""
    found = Matches([], [], [], [])
    for rule in rules:
        holds = True if rule.when is None else rule.when.evaluate(facts)
        if rule.ask and holds:
            permitted = facts.answers.get(rule.ask) if facts.answers else None
            holds = None if permitted is None else permitted is (rule.effect == "allow")
        if holds is None:
            found.failed.append(rule)
        if rule.effect in _RESTRICTIVE:
            if holds is not False:
                (found.tried if rule.trial else found.restricting).append(rule)
        elif holds:
            found.granting.append(rule)
    return found


class RuleSet:
    def __init__(self, rules: Iterable[Rule] = ()) -> None:
        self.rules = tuple(sorted(rules, key=lambda rule: rule.id))
        self.names = frozenset(name for rule in self.rules for name in rule.who)
        self._targets = lru_cache(maxsize=None)(self._index)
        self.on_server = lru_cache(MOST_CACHED)(self._on_server)
        self.shows_any = lru_cache(MOST_CACHED)(self._shows_any)
        self._remembered = lru_cache(MOST_CACHED)(self._select)

    def select(self, names: frozenset[str], kind: Kind, server: str, name: str) -> tuple[Rule, ...]:
        """The rules whose `who` and targets fit, in order of id. Conditions are left to `match`."""
        select = self._remembered if len(name) <= LONGEST_CACHED_NAME else self._select
        return select(names, kind, server, name)

    def forget(self) -> None:
        for cache in (self._targets, self.on_server, self.shows_any, self._remembered):
            cache.cache_clear()

    def _on_server(self, names: frozenset[str], server: str) -> list[Rule]:
        mine = (rule for rule in self.rules if not rule.who.isdisjoint(names))
        return [rule for rule in mine if any(target.server.matches(server) for target in rule.targets)]

    def _shows_any(self, names: frozenset[str], server: str) -> bool:
        return any(rule.effect == "show" for rule in self._on_server(names, server))

    def _index(self, kind: Kind, server: str) -> dict[str | None, list[tuple[Rule, Target]]]:
        """One server's targets, filed under their exact name, or under None when they need matching."""
        index: dict[str | None, list[tuple[Rule, Target]]] = {None: []}
        for rule in self.rules:
            for target in rule.targets:
                if target.kind == kind and target.server.matches(server):
                    exact = target.name.is_literal and kind != "resources"
                    index.setdefault(target.name.pattern if exact else None, []).append((rule, target))
        return index

    def _select(self, names: frozenset[str], kind: Kind, server: str, name: str) -> tuple[Rule, ...]:
        index = self._targets(kind, server)
        found = {
            rule
            for rule, target in (*index.get(name, ()), *index[None])
            if not rule.who.isdisjoint(names) and target.matches(name, loosely=rule.effect in _RESTRICTIVE)
        }
        return tuple(sorted(found, key=lambda rule: rule.id))
