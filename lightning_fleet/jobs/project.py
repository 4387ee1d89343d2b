"""Which files of a folder a job needs on other machines."""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from pathspec import GitIgnoreSpec

from lightning_fleet import text_file
from lightning_fleet.collectives.group import CHUNK_BYTES
from lightning_fleet.errors import SettingsError
from lightning_fleet.jobs.messages import File
from lightning_fleet.terminal import listing, size

MAX_FILES = 10_000
DEFAULT_MAX_BYTES = 200_000_000
NOT_A_NAME = re.compile("[\0-\x1f\ud800-\udfff]")  # as in Finder's "Icon\r", or bytes that are not UTF-8
_JUNCTION = 0xA0000003  # Windows' kind of link to a folder, which `is_symlink` does not count
_SECRETS = (
    ".env .env.* *.env .envrc *.pem *.key *.p12 *.pfx *.keystore id_rsa* id_ecdsa* id_ed25519* .netrc .npmrc "
    ".pypirc .git-credentials .ssh/ .aws/ .gnupg/ credentials credentials.* secrets/ secrets.* *.secret "
    "kaggle.json token.json client_secret*.json service[-_]account*.json"
)
_CHECKPOINTS = "*.ckpt *.pt *.pth *.safetensors checkpoints/ checkpoint-*/ lightning_logs/ wandb/"
_CLUTTER = ".git .hg/ __pycache__/ .*_cache/ .ipynb_checkpoints/ node_modules/ .ds_store"
_PRIVATE = GitIgnoreSpec.from_lines(f"{_SECRETS} {_CLUTTER}".split())
_LEFT_OUT = GitIgnoreSpec.from_lines(f"{_SECRETS} {_CHECKPOINTS} {_CLUTTER}".split())


class _Rules:
    """One .gitignore, read as git reads it."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._fold = str.lower if (folder / ".GITIGNORE").exists() else str  # if the disk ignores case
        patterns: list[Any] = []
        for line in self._fold(text_file.read(folder / ".gitignore", 1 << 20)).split("\n"):
            with contextlib.suppress(ValueError, re.error):  # a broken pattern matches nothing
                patterns += GitIgnoreSpec.from_lines([line]).patterns
        self._spec = GitIgnoreSpec(patterns)

    def ignores(self, path: Path, slash: str) -> bool | None:
        """None if no pattern matches."""
        return self._spec.check_file(self._fold(path.relative_to(self._folder).as_posix()) + slash).include


class Project:
    """The files as they were at the start, for a job may write to its folder and lenders may come later."""

    def __init__(self, root: Path, paths: Sequence[Path] = ()) -> None:
        self.root = root
        self._copies = tempfile.SpooledTemporaryFile(CHUNK_BYTES)  # noqa: SIM115  # it has no name, so it goes with us
        self._offsets: dict[bytes, int] = {}
        self._reading = threading.Lock()
        self.files = [self._add(path) for path in paths]

    @classmethod
    def of_folder(cls, root: Path, include: Sequence[Path], max_bytes: int = DEFAULT_MAX_BYTES) -> Project:
        """All of `root` but what .gitignore or our own rules leave out, and whatever is in `include`."""
        if root.resolve() in (Path.home().resolve(), *Path.home().resolve().parents):
            raise SettingsError(f"This would send all of {root}. Put the script in a folder of its own.")
        found = _walk(root, _rules_above(root), root)
        return cls._of(root, itertools.chain(_named(root, include), found), max_bytes)

    @classmethod
    def of_paths(cls, root: Path, paths: Sequence[Path], max_bytes: int = DEFAULT_MAX_BYTES) -> Project:
        return cls._of(root, _named(root, paths), max_bytes)

    @classmethod
    def _of(cls, root: Path, paths: Iterator[Path], max_bytes: int) -> Project:
        sizes: dict[Path, int] = {}
        total = 0
        try:
            for path in paths:
                if path not in sizes:
                    sizes[path] = path.stat().st_size
                    total += sizes[path]
                if total > max_bytes or len(sizes) > MAX_FILES:  # before reading any, or looking further
                    raise SettingsError(_too_large(root, sizes, max_bytes))
            return cls(root, sorted(sizes))
        except OSError as error:
            raise SettingsError(
                f"Cannot send {error.filename or root}: {error.strerror}. Close the program that has it "
                "open, allow reading it, or list it in .gitignore."
            ) from None

    def chunks(self, file: File) -> Iterator[bytes]:
        for done in range(0, file.size, CHUNK_BYTES):
            with self._reading:
                self._copies.seek(self._offsets[file.digest] + done)
                chunk = self._copies.read(min(CHUNK_BYTES, file.size - done))
            yield chunk

    def _add(self, path: Path) -> File:
        start, digest = self._copies.tell(), hashlib.sha256()
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                self._copies.write(chunk)
                digest.update(chunk)
        self._offsets[digest.digest()] = start
        name, is_executable = path.relative_to(self.root).as_posix(), bool(path.stat().st_mode & 0o100)
        return File(name, self._copies.tell() - start, digest.digest(), is_executable)


def _named(root: Path, include: Sequence[Path]) -> Iterator[Path]:
    for path in (Path(os.path.abspath(each)) for each in include):  # noqa: PTH100  # links stay where they are
        if not path.is_relative_to(root) or not path.exists():
            raise SettingsError(f"Cannot send {path}: it must exist, inside {root}. Move or link it there.")
        if NOT_A_NAME.search(str(path.relative_to(root))) or not (path.is_file() or path.is_dir()):
            raise SettingsError(f"Cannot send {str(path)!r}: it must be a file or folder with a plain name.")
        if path.is_file():
            yield path
        for each in path.rglob("*"):
            name = each.relative_to(path).as_posix().lower()
            if each.is_file() and not _PRIVATE.match_file(name) and not NOT_A_NAME.search(name):
                yield each


def _rules_above(root: Path) -> list[_Rules]:
    """Those of the repository that the folder is in."""
    repository = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    return [
        rule
        for folder in reversed(root.parents)
        if folder.is_relative_to(repository)
        for rule in _rules_in(folder)
    ]


def _rules_in(folder: Path) -> list[_Rules]:
    return [_Rules(folder)] if (folder / ".gitignore").is_file() else []


def _is_link(path: Path) -> bool:
    return path.is_symlink() or getattr(path.lstat(), "st_reparse_tag", 0) == _JUNCTION


def _walk(folder: Path, rules: list[_Rules], root: Path) -> Iterator[Path]:
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        if _is_left_out(path, rules, root):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not _is_link(path):
            yield from _walk(path, rules, root)


def _is_left_out(path: Path, rules: list[_Rules], root: Path) -> bool:
    slash = "/" * path.is_dir()
    if _is_link(path):  # a link must not carry out what would not be sent itself
        target = Path(os.path.realpath(path))
        inside = target.is_relative_to(root.resolve()) and target.relative_to(root.resolve()).as_posix()
        if not inside or _LEFT_OUT.match_file(inside.lower()):
            return True
    if _LEFT_OUT.match_file(path.name.lower() + slash) or NOT_A_NAME.search(path.name):
        return True
    if slash and any(os.path.lexists(path / sign) for sign in ("pyvenv.cfg", "conda-meta")):
        return True
    verdicts = (each.ignores(path, slash) for each in reversed(rules))
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _too_large(root: Path, sizes: dict[Path, int], max_bytes: int) -> str:
    is_many = len(sizes) > MAX_FILES
    weights: Counter[str] = Counter()
    for path, byte_count in sizes.items():
        weights[path.relative_to(root).parts[0]] += 1 if is_many else byte_count
    most = listing(name for name, _ in weights.most_common(3))
    if is_many:
        return (
            f"The project has over {MAX_FILES:,} files, most of them in {most}. List them in .gitignore, "
            "or archive them."
        )
    return (
        f"The project is over {size(max_bytes)}, most of it in {most}. List that in .gitignore, or "
        "raise --max-size."
    )
