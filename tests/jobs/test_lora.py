"""`macfleet train run.yaml`, on distilgpt2."""

import argparse
import json
import re
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM

from lightning_fleet.jobs import lora
from lightning_fleet.jobs.recipe import Recipe
from lightning_fleet.testing import start
from tests.console.parts import macfleet, outcome, report
from tests.console.test_lending import lend
from tests.models import GPT2, downloaded
from tests.serving.parts import client_for, complete, greedy


def held_out_losses(folder):
    """Without and with the adapter, as PEFT loads it."""
    recipe = Recipe.read(folder / "run.yaml")
    rows, model = (
        lora.blocks(lora.read_data(recipe), recipe)[1],
        AutoPeftModelForCausalLM.from_pretrained("adapter"),
    )
    with torch.no_grad():
        with model.disable_adapter():
            before = model(rows, labels=rows).loss.item()
        return before, model(rows, labels=rows).loss.item()


@pytest.mark.timeout(500)
def test_it_fine_tunes_across_a_fleet_resumes_and_leaves_an_adapter_that_is_then_served(tmp_path, code):
    downloaded(GPT2)
    (project := tmp_path / "project").mkdir()
    lines = Path(argparse.__file__).read_text().splitlines()[100:300]
    (project / "lines.jsonl").write_text("\n".join(json.dumps({"text": line}) for line in lines))
    recipe = (
        f"model: {GPT2}\ndata: lines.jsonl\nmax_length: 16\nbatch_size: 2\nlearning_rate: "
        "2e-3\nfleet:\n  nodes: 2\n"
    )
    lend(tmp_path, "air", code)
    for steps in (3, 6):
        (project / "run.yaml").write_text(f"{recipe}max_steps: {steps}\n")
        exitcode, output = outcome("train", "--code", code, "run.yaml", cwd=project)
        assert exitcode == 0, output
    assert "Restored all states" in output
    result = json.loads((project / "adapter/result.json").read_text())
    before, after = start(held_out_losses, project, cwd=project).result()
    assert result == {"steps": 6, "machines": 2, "held_out_loss": pytest.approx(after, rel=1e-3)}
    assert after < before
    assert (project / "adapter/last.ckpt").stat().st_size < 20e6

    server = macfleet(
        "serve",
        GPT2,
        "--adapter",
        "adapter",
        "--code",
        code,
        "-n",
        2,
        "--parallel",
        "pipeline",
        "--port",
        0,
        cwd=project,
    )
    expected = greedy(GPT2, "def parse(", 12, project / "adapter")
    with client_for(
        re.search(r"at (http\S+/v1)", server.wait_for_output("Ctrl-C ends that.", 200))[1]
    ) as client:
        assert complete(client, GPT2, "def parse(") == expected != greedy(GPT2, "def parse(", 12)
    assert [len(model["parts"]) for model in report("status", code)["models"]] == [2]
    server.interrupt()
    assert server.wait() == 130
    assert "Traceback" not in server.output


def read_data_set():
    Path("notes").mkdir()
    Path("notes/train.jsonl").write_text('{"body": " one "}\n{"body": null}\n{"body": "two"}\n')
    return lora.read_data(Recipe(GPT2, "notes", text_field="body"))


def test_a_data_set_is_read_through_the_datasets_library(tmp_path):
    assert start(read_data_set, cwd=tmp_path, env={"HF_DATASETS_CACHE": tmp_path / "cache"}).result() == [
        "one",
        "two",
    ]
