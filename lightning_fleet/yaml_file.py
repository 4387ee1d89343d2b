"""YAML as people type it. Values stay text, because YAML would read `no` as false and `40:17` as 2417."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from lightning_fleet import text_file
from lightning_fleet.errors import SettingsError
from lightning_fleet.terminal import printable

MAX_BYTES = 64 << 10
_MAX_DEPTH = 8
# What word processors and web pages put in place of plain quotes and spaces.
_TYPOGRAPHY = str.maketrans("\u201c\u201d\u2018\u2019\u00a0\u202f\u3000", "\"\"''   ", "\u200b")


@dataclass(frozen=True)
class Entry:
    value: Any  # text, a list, a Section, or None where it is empty
    place: str

    def error(self, problem: str) -> SettingsError:
        return SettingsError(printable(f"{self.place}: {problem}", limit=1000))

    def plain(self) -> Any:
        """The value, without the places of what is in it."""
        if isinstance(self.value, dict):
            return {key: entry.plain() for key, entry in self.value.items()}
        return [entry.plain() for entry in self.value] if isinstance(self.value, list) else self.value


Section = dict[str, Entry]


def read_text(path: Path) -> str:
    return text_file.read(path, MAX_BYTES).translate(_TYPOGRAPHY)


def parse(text: str, path: Path) -> Section:
    """Keys come back in lower case, with underscores for dashes and spaces."""
    if indented := re.search(r"^ *\t[ \t]*[^\s#]", text, re.MULTILINE):
        line = text.count("\n", 0, indented.start())
        raise _at(path, line).error("it is indented with a tab, which YAML forbids. Use spaces.")
    try:
        node = yaml.compose(text.replace("\t", " "), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        raise _at(path, mark.line if mark else 0).error(
            f"{error.problem}. Check the indentation here and above, and that a space follows each colon."
        ) from None
    except yaml.reader.ReaderError as error:
        raise _at(path, text.count("\n", 0, error.position)).error("remove the control character.") from None
    except RecursionError:
        raise _at(path, 0).error("it is nested too deeply.") from None
    return section(_at(path, 0) if node is None else _entry(node, node.start_mark.line, path, set(), 0))


def section(entry: Entry) -> Section:
    if not isinstance(entry.value, dict | None):
        raise entry.error("expected lines such as `name: value` from here on, with a space after the colon.")
    return entry.value or {}


def _at(path: Path, line: int, value: object = None) -> Entry:
    return Entry(value, f"{path}, line {line + 1}")


def _entry(node: yaml.Node, line: int, path: Path, seen: set[int], depth: int) -> Entry:
    if isinstance(node, yaml.ScalarNode):
        return _at(path, line, None if node.tag.endswith(":null") else node.value.strip() or None)
    if id(node) in seen or depth > _MAX_DEPTH:
        raise _at(path, line).error("it is nested too deeply, or repeats a block by an alias. Write it out.")
    seen.add(id(node))
    if isinstance(node, yaml.SequenceNode):
        return _at(
            path, line, [_entry(item, item.start_mark.line, path, seen, depth + 1) for item in node.value]
        )
    entries: Section = {}
    for name, value in node.value:
        entry = _entry(value, name.start_mark.line, path, seen, depth + 1)
        if not isinstance(name, yaml.ScalarNode):
            raise entry.error("expected a plain name before the colon.")
        key = re.sub(r"[\s-]+", "_", name.value.strip().lower())
        if key in entries:
            raise entry.error(f"{key} is given a second time. Keep one.")
        entries[key] = entry
    return _at(path, line, entries)
