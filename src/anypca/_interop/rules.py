"""Checking JSON values against a description of them."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

Test = Callable[[Any], Any]
Rule: TypeAlias = "Test | Record | ListOf | ByVersion"


class Record(NamedTuple):
    """A JSON object with exactly these keys."""

    fields: Mapping[str, Rule]
    nullable: bool = False


class ListOf(NamedTuple):
    record: Record


class ByVersion(NamedTuple):
    """A key whose rule has changed. Each rule holds from its version on.

    Where there is no rule, or None, the key must be absent and reads as `default`.
    """

    rules: Mapping[int, Rule | None]
    default: Any = None


def since(version: int, rule: Rule, default: Any = None) -> ByVersion:
    return ByVersion({version: rule}, default)


def until(version: int, rule: Rule) -> ByVersion:
    return ByVersion({1: rule, version + 1: None})


def one_of(*known: object) -> Test:
    return lambda x: any(type(x) is type(each) and x == each for each in known)


def either(*tests: Test) -> Test:
    return lambda x: any(test(x) for test in tests)


def of_type(*types: type) -> Test:
    return lambda x: type(x) in types


def list_of(test: Test) -> Test:
    return lambda x: type(x) is list and all(map(test, x))


def int_from(least: int) -> Test:
    return lambda x: type(x) is int and x >= least


def float_between(low: float, high: float = math.inf) -> Test:
    return lambda x: type(x) is float and low < x < high


def require(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def checked(name: str, value: Any, rule: Rule, version: int) -> Any:
    """Check a value, and return it with defaults for keys that its version lacks."""
    if isinstance(rule, ListOf):
        items = checked(name, value, of_type(list), version)
        return [checked(name, item, rule.record, version) for item in items]
    if not isinstance(rule, Record):
        require(callable(rule) and rule(value), f"{name} cannot be {reprlib.repr(value)}")
        return value
    if value is None and rule.nullable:
        return None
    rules = {key: _in_version(each, version) for key, each in rule.fields.items()}
    required = {key for key, each in rules.items() if each is not None}
    unexpected = checked(name, value, of_type(dict), version).keys() ^ required
    require(not unexpected, f"{name} has missing or unknown keys {sorted(unexpected)}")
    return {
        key: rule.fields[key].default  # type: ignore[union-attr]
        if each is None
        else checked(f"{name}.{key}", value[key], each, version)
        for key, each in rules.items()
    }


def _in_version(rule: Rule, version: int) -> Rule | None:
    if not isinstance(rule, ByVersion):
        return rule
    return rule.rules.get(max((v for v in rule.rules if v <= version), default=0))
