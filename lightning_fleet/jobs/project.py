"""Which files of a folder a job needs on other machines."""

from __future__ import annotations

import hashlib
import os
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from pathspec import GitIgnoreSpec

from lightning_fleet import text_file
from lightning_fleet.collectives.group import CHUNK_BYTES
from lightning_fleet.errors import SettingsError
from lightning_fleet.jobs.messages import File
from lightning_fleet.terminal import listing, size

MAX_FILES = 10_000
DEFAULT_MAX_BYTES = 200_000_000
_SECRETS = (
    ".env .env.* *.env .envrc *.pem *.key *.p12 *.pfx *.keystore id_rsa* id_ecdsa* id_ed25519* .netrc .npmrc "
    ".pypirc .git-credentials .ssh/ .aws/ .gnupg/ credentials credentials.* secrets/ secrets.* *.secret "
    "kaggle.json token.json client_secret*.json service[-_]account*.json"
)
_CHECKPOINTS = "*.ckpt *.pt *.pth *.safetensors checkpoints/ checkpoint-*/ lightning_logs/ wandb/"
_CLUTTER = ".git .hg/ __pycache__/ .*_cache/ .ipynb_checkpoints/ node_modules/ .ds_store"
_PRIVATE = GitIgnoreSpec.from_lines(f"{_SECRETS} {_CLUTTER}".split())
_LEFT_OUT = GitIgnoreSpec.from_lines(f"{_SECRETS} {_CHECKPOINTS} {_CLUTTER}".split())
Rules = list[tuple[Path, GitIgnoreSpec]]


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
        return cls._of(root, _chain(_walk(root, _rules_above(root), root), root, include), max_bytes)

    @classmethod
    def of_paths(cls, root: Path, paths: Sequence[Path], max_bytes: int = DEFAULT_MAX_BYTES) -> Project:
        return cls._of(root, _chain(iter(()), root, paths), max_bytes)

    @classmethod
    def _of(cls, root: Path, paths: Iterator[Path], max_bytes: int) -> Project:
        sizes: dict[Path, int] = {}
        total = 0
        for path in paths:
            if path not in sizes:
                sizes[path] = path.stat().st_size
                total += sizes[path]
            if total > max_bytes or len(sizes) > MAX_FILES:  # before reading any, or looking further
                raise SettingsError(_too_large(root, sizes, max_bytes))
        return cls(root, sorted(sizes))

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


def _chain(found: Iterator[Path], root: Path, include: Sequence[Path]) -> Iterator[Path]:
    for path in (Path(os.path.abspath(each)) for each in include):  # noqa: PTH100  # links stay where they are
        if not path.is_relative_to(root) or not path.exists():
            raise SettingsError(f"Cannot send {path}: it must exist, inside {root}. Move or link it there.")
        if not path.is_dir():
            yield path
        for each in path.rglob("*"):
            if each.is_file() and not _PRIVATE.match_file(each.relative_to(path).as_posix().lower()):
                yield each
    yield from found


def _rules_above(root: Path) -> Rules:
    """Those of the repository that the folder is in."""
    repository = next((folder for folder in (root, *root.parents) if (folder / ".git").exists()), root)
    return [
        rule
        for folder in reversed(root.parents)
        if folder.is_relative_to(repository)
        for rule in _rules_in(folder)
    ]


def _rules_in(folder: Path) -> Rules:
    file = folder / ".gitignore"
    return (
        [(folder, GitIgnoreSpec.from_lines(text_file.read(file, 1 << 20).splitlines()))]
        if file.is_file()
        else []
    )


def _walk(folder: Path, rules: Rules, root: Path) -> Iterator[Path]:
    rules = rules + _rules_in(folder)
    for path in sorted(folder.iterdir()):
        if _is_left_out(path, rules, root):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _walk(path, rules, root)


def _is_left_out(path: Path, rules: Rules, root: Path) -> bool:
    slash = "/" * path.is_dir()
    if path.is_symlink():  # a link must not carry out what would not be sent itself
        target = Path(os.path.realpath(path))
        inside = target.is_relative_to(root.resolve()) and target.relative_to(root.resolve()).as_posix()
        if not inside or _LEFT_OUT.match_file(inside.lower()):
            return True
    if _LEFT_OUT.match_file(path.name.lower() + slash) or not path.name.isprintable():  # Finder's "Icon\r"
        return True
    if slash and ((path / "pyvenv.cfg").exists() or (path / "conda-meta").exists()):
        return True
    verdicts = (
        spec.check_file(path.relative_to(base).as_posix() + slash).include for base, spec in reversed(rules)
    )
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
