"""Training texts from a text, JSONL or CSV file, as people really save them."""

from __future__ import annotations

import csv
import json
import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from lightning_fleet import text_file
from lightning_fleet.errors import SettingsError
from lightning_fleet.terminal import listing, printable

MAX_BYTES = 256 << 20
SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson", ".json", ".csv", ".tsv")
_NOT_TEXT = (".xlsx", ".xls", ".pdf", ".docx", ".parquet", ".gz", ".zip")
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_HALF_CHARACTER = re.compile(
    "[\ud800-\udfff]"
)  # JSON's escape for an emoji, cut in two; tokenizers refuse it
Text = str | list[dict[str, str]]  # a document, or the messages of a chat


def read_texts(path: Path, field: str) -> list[Text]:
    content, suffix = text_file.read(path, MAX_BYTES), path.suffix.lower()
    if "\0" in content or content.startswith("{\\rtf") or suffix in _NOT_TEXT:
        raise SettingsError(f"{path} is not plain text. Save it as one of {', '.join(SUFFIXES)}.")
    try:
        if suffix in (".csv", ".tsv"):
            texts = list(_from_table(content, field))
        elif suffix in (".jsonl", ".ndjson", ".json"):
            texts = list(_from_json(content, field))
        else:
            texts = [content]
    except _LineError as error:
        raise SettingsError(printable(f"{path}, line {error.args[0]}: {error.args[1]}", 1000)) from None
    if not (texts := [text for text in map(tidy, texts) if text]):
        raise SettingsError(f"{path} has no text.")
    return texts


def tidy(text: Text) -> Text:
    if not isinstance(text, str):
        return [{key: _whole(value) for key, value in message.items()} for message in text]
    return unicodedata.normalize("NFC", _whole(text)).replace("\r\n", "\n").strip()


def text_of(record: Any, field: str) -> Text:
    """Raises ValueError with what is wrong."""
    if isinstance(record, str):
        return record
    if not isinstance(record, Mapping):
        raise ValueError(f'expected a record such as {{"{field}": "..."}}.')
    values = {_plain(str(key)): value for key, value in record.items()}
    if _plain(field) in values:
        if isinstance(value := values[_plain(field)], list | dict):
            raise ValueError(f"{field} must be text.")
        return "" if value is None else str(value)
    if isinstance(messages := values.get("messages"), list):
        try:
            return [
                {"role": str.strip(each["role"]), "content": str.strip(each["content"])} for each in messages
            ]
        except (KeyError, TypeError):
            raise ValueError("each of the messages needs a role and a content, both as text.") from None
    raise ValueError(
        f"there is no {field!r} among {listing(map(str, record))}. Name the right one in text_field."
    )


class _LineError(Exception):
    """A line's number, and what is wrong with it."""


def _whole(text: str) -> str:
    return _HALF_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)


def _plain(name: str) -> str:
    return " ".join(name.replace("_", " ").casefold().split())


def _from_json(content: str, field: str) -> Iterator[Text]:
    """Values one after another, however they are spread over lines. A list stands for its items."""
    decoder, position, line = json.JSONDecoder(strict=False), 0, 1
    while position < len(content):
        if content[position].isspace() or content[position] in ",[]":
            line, position = line + (content[position] == "\n"), position + 1
            continue
        try:
            value, end = decoder.raw_decode(content, position)
            yield text_of(value, field)
        except json.JSONDecodeError as error:
            # A record that is cut short is noticed only in the next.
            is_one_line = content[position:].partition("\n")[0].strip() != "{"
            raise _LineError(
                line if is_one_line else error.lineno, f"this is not JSON ({error.msg})."
            ) from None
        except (ValueError, RecursionError) as error:
            raise _LineError(line, str(error)) from None
        line, position = line + content.count("\n", position, end), end


def _from_table(content: str, field: str) -> Iterator[Text]:
    csv.field_size_limit(MAX_BYTES)
    lines = content.split("\n")
    start, delimiter, header = _find_header(lines[:_LINES_ABOVE_HEADER], field)
    column = header.index(_plain(field))
    if header.count(_plain(field)) > 1:
        raise _LineError(start + 1, f"two columns are called {field!r}. Rename one.")
    width = 0
    for line, row, as_written in _rows(lines, start + 1, delimiter):
        # Some programs end every row with a delimiter, so the first row may add empty cells to the header's.
        width = width or max(len(header), len(row))
        if len(row) > width or _has_text(row[len(header) :]):
            if len(header) > 1:
                raise _LineError(
                    line, f"it has more cells than the header. Put quotes around text with {delimiter!r}."
                )
            yield as_written  # one column, so that was a comma in the text
        elif len(row) <= column:
            raise _LineError(
                line, f"it ends before the column {field!r}. Put quotes around text with line breaks."
            )
        elif list(map(_plain, row)) != header:  # joined files repeat it
            yield row[column]


def _rows(lines: list[str], start: int, delimiter: str) -> Iterator[tuple[int, list[str], str]]:
    """From `lines[start]` on, each row that is not empty: its line's number, its cells and its source."""
    source = (f"{line}\n" for line in lines[start:])
    reader, done = csv.reader(source, delimiter=delimiter, strict=True, skipinitialspace=True), start
    try:
        for row in reader:
            first, done = done, start + reader.line_num
            if _has_text(row):
                yield first + 1, row, "\n".join(lines[first:done])
    except csv.Error:
        raise _LineError(
            done + 1, 'a quote is not closed, or stands inside quoted text. Write that one as "".'
        ) from None


def _has_text(cells: list[str]) -> bool:
    return any(cell.strip() for cell in cells)


def _find_header(lines: list[str], field: str) -> tuple[int, str, list[str]]:
    """The first line that names the field, below any title."""
    for index, line in enumerate(lines):
        readings = [
            (each, list(map(_plain, next(csv.reader([line], delimiter=each, skipinitialspace=True)))))
            for each in _DELIMITERS
        ]
        if fitting := [reading for reading in readings if _plain(field) in reading[1]]:
            return index, *max(fitting, key=lambda reading: len(reading[1]))
    first = next((line for line in lines if line.strip()), "")
    raise _LineError(
        1, f"no column is called {field!r} in {first[:200]!r}. Name the right one in text_field."
    )
