"""One common start: an unseeded script builds the same data on every machine of a run."""

import json
import os
import subprocess
import sys
import textwrap

import pytest

from lightning_fleet import startup
from lightning_fleet.startup import Seeds

RUN, NEXT_RUN = Seeds(1, 2), Seeds(3, 4)


def run(folder, script, *machines):
    """The `found` of each machine, given by its seeds and rank. Each has a folder of its own."""
    processes = []
    for index, (seeds, rank) in enumerate(machines):
        (own := folder / str(index)).mkdir()
        text = f"import json, sys\nrank, found = int(sys.argv[1]), {{}}\n{textwrap.dedent(script)}"
        (own / "job.py").write_text(f"{text}\nif __name__ == '__main__': print(json.dumps(found))")
        command, environment = [sys.executable, "job.py", str(rank)], os.environ | startup.variables(seeds)
        processes.append(subprocess.Popen(command, cwd=own, env=environment, stdout=subprocess.PIPE))
    return [json.loads(process.communicate(timeout=300)[0]) for process in processes]


def agreeing(first, second):
    return {key for key in first if first[key] == second[key]}


def test_unseeded_draws_agree_within_a_run_and_differ_between_runs(tmp_path):
    script = """
        import random, secrets, tempfile
        assert "numpy" not in sys.modules
        import numpy as np
        def fresh():
            return np.random.default_rng().random()
        if rank == 0:
            fresh(), random.Random(), np.random.RandomState()
        found["set"] = list(set("abcdefghijklmnopqrstuvwxyz"))
        found["random"], found["numpy"] = random.random(), np.random.rand()
        found["Random"], found["RandomState"] = random.Random().random(), np.random.RandomState().rand()
        found["default_rng"] = [fresh() for _ in range(3)]
        random.seed()
        found["reseeded"] = random.random()
        random.seed(7), np.random.seed(7)
        found["seeded"] = [random.random(), random.Random(7).random(), np.random.rand()]
        found["secret"], found["temporary"] = secrets.token_hex(), tempfile.mktemp()
    """
    first, second, later = run(tmp_path, script, (RUN, 0), (RUN, 1), (NEXT_RUN, 0))
    assert first.keys() - agreeing(first, second) == {"secret", "temporary"}
    assert agreeing(first, later) == {"seeded"}
    assert first["seeded"] == [0.32383276483316237, 0.32383276483316237, 0.07630828937395717]
    assert len({*first["default_rng"], first["random"], first["numpy"]}) == 5


def test_folders_are_listed_in_order_and_children_keep_that_but_draw_their_own(tmp_path):
    script = """
        import glob, multiprocessing, os, pathlib, pickle, random, shutil, subprocess
        def look(_=None):
            return os.listdir("data"), random.random(), random.Random().random()
        if __name__ == "__main__" and rank:
            found = look()
        elif __name__ == "__main__":
            os.mkdir("data")
            for number in random.sample(range(10, 50), 40):
                pathlib.Path("data", str(number)).touch()
            with os.scandir("data") as scan:
                lists = [[entry.name for entry in scan], next(os.walk("data"))[2], glob.glob("*", root_dir="data")]
            lists += [[path.name for path in paths] for paths in (pathlib.Path("data").iterdir(), pathlib.Path().glob("*/*"))]
            lists += [pickle.loads(pickle.dumps(os.listdir))("data"), type("A", (), {"list": os.listdir})().list("data")]
            children = [json.loads(subprocess.check_output([sys.executable, "job.py", "1"])) for _ in range(2)]
            for method in {"spawn", "fork"}.intersection(multiprocessing.get_all_start_methods()):
                with multiprocessing.get_context(method).Pool(1, maxtasksperchild=1) as pool:
                    children += pool.map(look, range(2), 1)
            found = {"lists": lists + [each[0] for each in children], "draws": [x for each in children for x in each[1:]]}
            found["guard"] = shutil.rmtree.avoids_symlink_attacks or os.name == "nt"
    """  # noqa: E501
    [found] = run(tmp_path, script, (RUN, 0))
    assert all(names == list(map(str, range(10, 50))) for names in found["lists"])
    assert len(set(found["draws"])) == len(found["draws"]) >= 8
    assert found["guard"]


def test_the_script_is_run_as_ever_and_another_sitecustomize_too(tmp_path):
    script = """
        import sitecustomize
        found = [__name__, sys.argv, sitecustomize.network_guard.__name__, any("startup" in each for each in sys.path[1:])]
    """  # noqa: E501
    assert run(tmp_path, script, (RUN, 0)) == [["__main__", ["job.py", "0"], "network_guard", False]]


def test_the_users_own_hash_seed_is_kept(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    assert startup.variables(startup.fresh_seeds())["PYTHONHASHSEED"] == "0"
    monkeypatch.setenv("PYTHONHASHSEED", "random")
    assert len({startup.fresh_seeds().hashing for _ in range(3)}) > 1


def test_a_new_generator_follows_torchs_stream_so_augmentation_differs_and_shuffling_agrees(tmp_path):
    script = """
        import numpy as np, torch
        from torch.utils.data import DataLoader, IterableDataset
        class Stream(IterableDataset):
            def __iter__(self):
                return iter(np.random.default_rng().permutation(20).tolist())
        class Noise:
            def __len__(self):
                return 4
            def __getitem__(self, index):
                return np.random.default_rng().random()
        def read(data, workers=0):
            return list(DataLoader(data, None, num_workers=workers))
        if __name__ == "__main__":
            found["torch"] = torch.rand(1).item()
            torch.rand(5 * (rank == 0))
            found["split"] = np.random.default_rng().random()
            for epoch in range(rank, 2):  # the second machine comes late
                torch.manual_seed(epoch)
                found["before"], found["shuffled"] = found.get("shuffled"), read(Stream())
            found["shuffled by a worker"] = read(Stream(), 1)
            torch.manual_seed(100 + rank)
            found["noise"] = [*read(Noise()), *read(Noise(), 2), np.random.default_rng().random()]
    """
    first, second = run(tmp_path, script, (RUN, 0), (RUN, 1))
    assert agreeing(first, second) == {"torch", "split", "shuffled", "shuffled by a worker"}
    assert first["before"] != first["shuffled"]
    assert len({*first["noise"], *second["noise"]}) == 18


@pytest.mark.mlx
def test_mlx_is_seeded_and_without_torch_a_new_generator_follows_numpys_stream(tmp_path):
    script = """
        import mlx.core as mx, numpy as np
        found["mlx"] = mx.random.uniform().item()
        np.random.seed(rank)
        found["noise"] = [np.random.default_rng().random() for _ in range(3)]
    """
    first, second = run(tmp_path, script, (RUN, 0), (RUN, 1))
    assert agreeing(first, second) == {"mlx"}
