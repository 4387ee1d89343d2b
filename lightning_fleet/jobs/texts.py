"""Training texts from a text, JSONL or CSV file, as people really save them."""

from __future__ import annotations

import csv
import io
import json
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
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip() if isinstance(text, str) else text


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
    lines = content.split("\n")
    start, delimiter, header = _find_header(lines[:_LINES_ABOVE_HEADER], field)
    column = header.index(_plain(field))
    if header.count(_plain(field)) > 1:
        raise _LineError(start + 1, f"two columns are called {field!r}. Rename one.")
    csv.field_size_limit(MAX_BYTES)
    rows = csv.reader(
        io.StringIO("\n".join(lines[start + 1 :])), delimiter=delimiter, strict=True, skipinitialspace=True
    )
    line, width = start + 2, None
    try:
        for row in rows:
            width = width or (
                max(len(header), len(row)) if row else None
            )  # some programs end every row with a delimiter
            if any(cell.strip() for cell in row[len(header) :]) or (any(row) and len(row) > (width or 0)):
                if len(header) > 1:
                    raise _LineError(
                        line, f"it has more cells than the header. Put quotes around text with {delimiter!r}."
                    )
                row = [lines[line - 1]]  # one column, so that was a comma in the text
            is_header = [_plain(cell) for cell in row] == header  # joined files repeat it
            if len(row) > column and not is_header:
                yield row[column]
            elif any(cell.strip() for cell in row) and len(row) <= column:
                raise _LineError(
                    line, f"it ends before the column {field!r}. Put quotes around text with line breaks."
                )
            line = start + 2 + rows.line_num
    except csv.Error:
        raise _LineError(
            line, 'a quote is not closed, or stands inside quoted text. Write that one as "".'
        ) from None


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
