"""Command lines as gflags reads them."""

import os
import re
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence

import kvferry
from kvferry import InvalidArgumentError, _native
from mooncake import _command

_TRUTHS = dict.fromkeys(["1", "t", "true", "y", "yes"], True) | dict.fromkeys(
    ["0", "f", "false", "n", "no"], False
)
_HELP = {"h", "help", "helpfull", "helpshort"}
#: gflags' own flags that take a value.
_SOURCES = {"flagfile", "fromenv", "tryfromenv", "undefok"}
_DEEPEST_FLAGFILE = 16


class Flags(dict[str, str]):
    """The last value of each flag."""

    def __init__(self, words: Sequence[str], valued: Collection[str], switches: Collection[str] = ()) -> None:
        self._valued, self._switches = {*valued, *_SOURCES}, {*switches, *_HELP, "version"}
        self._read(words, 0)

    def answer_questions(self, program: str, usage: str) -> None:
        if self.keys() & _HELP:
            print(usage)
            sys.exit(0)
        if self.is_on("version"):
            print(program, kvferry.__version__)
            sys.exit(0)

    def add_defaults(self, values: Mapping[object, object]) -> None:
        for name, value in values.items():
            if value is not None:
                self.setdefault(str(name), str(value))

    def warn_of_others(self, program: str) -> None:
        if ignored := [name for name in self if name not in self._valued and name not in self._switches]:
            _command.say(program, f"ignoring flags that mean nothing to kvferry: {ignored}")

    def is_on(self, name: str) -> bool:
        text = self.get(name, "false")
        if text.lower() not in _TRUTHS:
            raise InvalidArgumentError(f"--{name} is true or false, not {text!r}")
        return _TRUTHS[text.lower()]

    def port(self, name: str, default: int) -> int:
        text = self.get(name, str(default))
        if not re.fullmatch("[0-9]{1,5}", text) or int(text) >= 1 << 16:
            raise InvalidArgumentError(f"--{name} is a number below 65536, not {text!r}")
        return int(text)

    def _read(self, words: Sequence[str], depth: int) -> None:
        for name, value in self._pairs(list(words)):
            parts = [part for part in value.split(",") if part]
            if name == "flagfile":
                for path in parts:
                    self._read(_lines_of(path, depth), depth + 1)
            elif name in ("fromenv", "tryfromenv"):
                for part in parts:
                    if f"FLAGS_{part}" in os.environ:
                        self[part] = os.environ[f"FLAGS_{part}"]
                    elif name == "fromenv":
                        raise InvalidArgumentError(f"--fromenv needs the variable {'FLAGS_' + part!r}")
            else:
                self[name] = value

    def _pairs(self, rest: list[str]) -> Iterator[tuple[str, str]]:
        while rest and (word := rest.pop(0)) != "--":
            if not word.startswith("-"):
                raise InvalidArgumentError(f"{word!r} is not a flag; see --help")
            name, equals, value = word.lstrip("-").partition("=")
            name = name.replace("-", "_")
            if equals:
                yield name, value
            elif name in self._valued:
                if not rest:
                    raise InvalidArgumentError(f"--{name} needs a value")
                yield name, rest.pop(0)
            elif name.startswith("no") and name[2:] in self._switches:
                yield name[2:], "false"
            elif rest and not re.match(r"-\D", rest[0]):
                yield name, rest.pop(0)
            else:
                yield name, "true"


def read_config(path: str) -> dict[object, object]:
    """The flags in a JSON or YAML file."""
    if path.endswith(".json"):
        return dict(_native.read_json(path))
    import yaml

    text = _native.read_text(path)
    try:
        values = yaml.safe_load(text)
    except (ValueError, yaml.YAMLError) as cause:
        raise InvalidArgumentError(f"cannot read {path!r}: {cause}") from cause
    if not isinstance(values, dict):
        raise InvalidArgumentError(f"{path!r} does not map flags to values")
    return values


def _lines_of(path: str, depth: int) -> list[str]:
    if depth == _DEEPEST_FLAGFILE:
        raise InvalidArgumentError(f"the flagfile {path!r} includes itself")
    lines = (line.strip() for line in _native.read_text(path).splitlines())
    return [line for line in lines if line and not line.startswith("#")]
