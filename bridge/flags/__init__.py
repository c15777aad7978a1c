"""Holds the bridge's settings, which come from the environment, `paddle.set_flags` or `enable`."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PREFIX = "FLAGS_bridge_"
SWITCHES = ("FLAGS_use_bridge", "FLAGS_use_ngraph")
_BOOLEANS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


def _boolean(value: object) -> bool:
    return _BOOLEANS[str(value).strip().lower()]


def _count(value: object) -> int:
    if (count := int(str(value))) < 1:
        raise ValueError
    return count


class _Misspelt(ValueError):
    """Says what is wrong with one name in a flag's value."""


def _denied(value: str | Iterable[str]) -> frozenset[str]:
    from . import deniable

    text, denied = value if isinstance(value, str) else ",".join(value), set[str]()
    for name in filter(None, map(str.strip, text.split(","))):
        if not (meant := deniable.meaning_of(name)):
            raise _Misspelt(f"{name!r} is no op, pass or kernel. {deniable.advice_on(name)}")
        denied.update(meant)
    return frozenset(denied)


def _file(*suffixes: str) -> Callable[[object], bool | Path]:
    def parse(value: object) -> bool | Path:
        text = str(value).strip()
        if Path(text).suffix.lower() in suffixes:
            return Path(text).expanduser().absolute()  # the script may change its directory
        return _boolean(text)

    return parse


def _trace_file(value: object) -> Path | None:
    if (target := _file(".json")(value)) is True:
        raise ValueError
    return target or None


def _matching(pattern: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if not re.fullmatch(pattern, text := str(value).strip().lower()):
            raise ValueError
        return text

    return parse


def _option(default: Any, parse: Callable[[Any], Any], allowed: str) -> Any:
    return field(default=default, metadata={"parse": parse, "allowed": allowed})


_ON_OFF = "1, 0, true, false, on or off"


@dataclass(frozen=True)
class Settings:
    """Holds the value of every flag.

    Each field but the first is the flag `FLAGS_bridge_<name>`, and an option of `enable`.
    """

    enabled: bool = _option(False, _boolean, _ON_OFF)
    device: str = _option("cpu", _matching(r"cpu|gpu(:[0-9]+)?"), "cpu, gpu or gpu:N")
    precision: str = _option("fp32", _matching("fp32|tf32|bf16|int8"), "fp32, tf32, bf16 or int8")
    eager: bool = _option(True, _boolean, _ON_OFF)
    cache_mb: int = _option(256, _count, "a whole number from 1 up")
    threads: int | None = _option(None, _count, "a whole number from 1 up")
    deny: frozenset[str] = _option(frozenset(), _denied, "names separated by commas")
    strict: bool = _option(False, _boolean, _ON_OFF)
    check: bool = _option(False, _boolean, _ON_OFF)
    report: bool | Path = _option(
        False, _file(".json", ".html"), "1, 0 or a path that ends in .json or .html"
    )
    dump: bool = _option(False, _boolean, _ON_OFF)
    profile: Path | None = _option(None, _trace_file, "0 or a path that ends in .json")

    @property
    def report_page(self) -> Path | None:
        target = self.report
        return target if isinstance(target, Path) and target.suffix.lower() == ".html" else None

    @property
    def times_kernels(self) -> bool:
        return bool(self.profile or self.report_page)

    def with_flags(self, flags: Mapping[str, Any]) -> Settings:
        return self._with(flags, _BY_FLAG)

    def with_options(self, options: Mapping[str, Any]) -> Settings:
        return self._with(options, _BY_OPTION)

    def flag(self, name: str) -> Any:
        """Returns a flag's value, in a form that setting the flag accepts."""
        value = getattr(self, _lookup(name, _BY_FLAG).name)
        if isinstance(value, frozenset):
            return ",".join(sorted(value))
        return str(value) if isinstance(value, Path) else value

    def _with(self, values: Mapping[str, Any], known: _Fields) -> Settings:
        changes: dict[str, Any] = {}
        for name, value in values.items():
            option = _lookup(name, known)
            try:
                unset = value is None or value == ""
                changes[option.name] = option.default if unset else option.metadata["parse"](value)
            except _Misspelt as error:
                raise ValueError(f"{name}: {error}") from None
            except (KeyError, TypeError, ValueError):
                allowed = option.metadata["allowed"]
                raise ValueError(f"{name} must be {allowed}, not {value!r}") from None
        return dataclasses.replace(self, **changes)


_Fields = Mapping[str, dataclasses.Field[Any]]
_ENABLED, *_OPTIONS = dataclasses.fields(Settings)
_BY_OPTION = {option.name: option for option in _OPTIONS}
_BY_FLAG = dict.fromkeys(SWITCHES, _ENABLED) | {PREFIX + o.name: o for o in _OPTIONS}


def _lookup(name: str, known: _Fields) -> dataclasses.Field[Any]:
    if name not in known:
        raise ValueError(f"Paddle Bridge has no setting {name}. It has {', '.join(known)}")
    return known[name]


def is_ours(flag: str) -> bool:
    return flag in SWITCHES or flag.lower().startswith(PREFIX.lower())


def from_environment(environment: Mapping[str, str]) -> Settings:
    """Reads the settings from environment variables.

    `FLAGS_use_bridge` overrides `FLAGS_use_ngraph`.
    """
    names = sorted(filter(is_ours, environment), key=lambda name: name == SWITCHES[0])
    return Settings().with_flags({n: environment[n] for n in names if environment[n].strip()})


_current: Settings | None = None
_observers: list[Callable[[Settings], None]] = []


def current() -> Settings:
    global _current
    _current = _current or from_environment(os.environ)
    return _current


def use(settings: Settings) -> None:
    """Makes these the current settings, and notifies the observers."""
    global _current
    _current = settings
    for observer in _observers:
        observer(settings)


def observe(observer: Callable[[Settings], None]) -> None:
    """Calls `observer` with the current settings, and again whenever they change."""
    _observers.append(observer)
    observer(current())


@contextlib.contextmanager
def changed(**values: Any) -> Iterator[None]:
    """Overrides some settings for the duration of a `with` block."""
    before = current()
    use(dataclasses.replace(before, **values))
    try:
        yield
    finally:
        use(before)
