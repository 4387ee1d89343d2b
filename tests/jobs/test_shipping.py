"""What is sent to a lender, where it may land, and what the lender must have."""

import hashlib
from importlib import metadata

import numpy as np
import pytest

from lightning_fleet import ProtocolError, SettingsError
from lightning_fleet.jobs import packages
from lightning_fleet.jobs.depot import Depot
from lightning_fleet.jobs.messages import File
from lightning_fleet.jobs.project import Project
from tests.console.test_lending import write


def paths(root, include=()):
    return [file.path for file in Project.of_folder(root, [root / name for name in include]).files]


def test_secrets_environments_checkpoints_and_ignored_files_stay_here(tmp_path):
    kept = ["data/keep.csv", "src/.gitignore", "src/a.py", "train.py"]
    left = (
        ".ENV credentials.py kaggle.json data/.env id_rsa keys/tls.pem .aws/config env/pyvenv.cfg "
        "env/lib/x.py last.ckpt data/big.csv "
        "src/b.log src/out/c"
    )
    root = write(tmp_path / "repo/project", dict.fromkeys([*kept, *left.split()], ""))
    (tmp_path / "repo/.git").mkdir()
    (tmp_path / "repo/.gitignore").write_bytes("*.csv\r\n!keep.csv\r\n".encode("utf-8-sig"))
    (root / "src/.gitignore").write_text("*.log\nout/\n")
    (tmp_path / "private").write_text("secret")
    (root / "outside").symlink_to(tmp_path / "private")
    (root / "disguised").symlink_to(root / "id_rsa")
    (root / "Icon\r").touch()
    (root / "circle").symlink_to(root)
    assert paths(root) == kept
    assert set(paths(root, ["data", "last.ckpt"])) == {*kept, "data/big.csv", "last.ckpt"}


def test_too_much_is_refused_by_name_before_it_is_read(tmp_path):
    write(tmp_path, {"train.py": "", "data/a": ""})
    with (tmp_path / "data/huge").open("wb") as sparse:
        sparse.truncate(10**11)
    with pytest.raises(SettingsError, match=r"over 200\.0 MB, most of it in data"):
        paths(tmp_path)


def test_a_late_lender_gets_the_files_as_they_were_at_the_start(tmp_path):
    project = Project.of_folder(write(tmp_path, {"a.log": "begun", "b": "x" * 3_000_000}), [])
    write(tmp_path, {"a.log": "and grown"})
    assert [b"".join(project.chunks(file)) for file in project.files] == [b"begun", b"x" * 3_000_000]


def described(path, content=b""):
    return File(path, len(content), hashlib.sha256(content).digest(), is_executable=False)


@pytest.mark.parametrize(
    "path", ["../x", "/etc/x", "a/../../x", "a\\..\\x", "C:x", "", "a//b", ".. /x", "a/NUL.txt", "a\0"]
)
def test_no_file_can_land_outside_the_folder(path, monkeypatch):
    monkeypatch.setattr("platform.system", lambda: "Windows")
    with Depot() as depot, pytest.raises(ProtocolError, match="not allowed"):
        depot.missing([described(path)])


def test_a_content_is_fetched_once_checked_and_removed_in_the_end():
    def chunks(content):
        return iter([np.frombuffer(part, np.uint8) for part in (content, b"")]).__next__

    files = [described("a", b"same"), described("b/c", b"same")]
    with Depot() as depot:
        [wanted] = depot.missing(files)
        for wrong in (b"else", b"same, and more"):
            with pytest.raises(ProtocolError, match="changed while it was sent"):
                depot.store(wanted, chunks(wrong))
        depot.store(wanted, chunks(b"same"))
        with depot.laid_out(files) as folder:
            assert (folder / "b/c").read_bytes() == b"same"
        assert (folder.exists(), depot.missing(files)) == (False, [])
    assert not folder.parent.exists()


def test_the_packages_are_those_that_the_script_always_imports(tmp_path):
    files = {
        "train.py": "import os, own.a\ntry:\n    import optional\nexcept ImportError: pass",
        "own/a.py": "from . import b\nimport numpy",
        "own/b.py": "from yaml import safe_load",
        "unrelated.py": "import pytest",
    }
    modules = packages.imports_of(write(tmp_path, files) / "train.py")
    assert modules == {"numpy", "yaml"}
    versions = packages.versions_for(modules)
    assert versions.keys() == {"Python", "lightning-fleet", "numpy", "pyyaml"}
    assert packages.compare(versions) == (None, [])


def test_mlx_is_asked_for_by_its_own_name_and_not_by_one_platforms_backend():
    assert packages.versions_for(["mlx"]).keys() == {"Python", "lightning-fleet", "mlx"}


def test_a_lender_names_what_to_install():
    obstacle, notes = packages.compare({"torch": "1.2.3+cpu", "no-such-package": "4.5", "numpy": "0.1"})
    assert obstacle == "it needs `pip install torch==1.2.3 no-such-package==4.5`"
    assert notes == [f"numpy is {metadata.version('numpy')} there and 0.1 here"]
    assert "impossible" in packages.compare({"x; rm -rf": "1"})[0]
