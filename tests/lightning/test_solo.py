"""Real fleets for which pooling does not pay. `tests/core/test_solo.py` has the faults."""

import time
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_fleet.elastic import suspension
from lightning_fleet.registration import ACCELERATE_MARKER
from lightning_fleet.training.tuning import planner, solo
from testbed import Lab, results, run_fleet, start_fleet
from tests.lightning.parts import Regression, assert_one_model, loader, trainer

ON = {"MACFLEET_SOLO": "on"}


def always_lose():
    """Whether it really does would depend on how busy the test machine is."""
    solo.Solo._would_gain = lambda self, alone, steps: True
    solo._PAYS_AGAIN = float("inf")


def fit(index, strategy="macfleet", batch_size=4):
    always_lose()
    torch.manual_seed(0)
    module = Regression(width=8)
    saver = ModelCheckpoint("saved", "{step}", monitor="val_loss", save_last=True)
    fitting = trainer(
        strategy, max_epochs=3, val_check_interval=3, callbacks=[saver], enable_checkpointing=True
    )
    fitting.fit(module, loader(batch_size, 250), loader(50))
    after = {"random": torch.rand(3)}
    for path in Path("saved").iterdir():
        after |= {f"{path.name} {name}": each for name, each in torch.load(path)["state_dict"].items()}
    assert Path(saver.best_model_path).exists()
    [metrics] = fitting.test(module, loader(50), ckpt_path="best", verbose=False)
    return {"loss": torch.tensor(metrics["test_loss"]), **after, **module.state_dict()}


def test_one_machine_carries_on_and_all_end_with_its_result_checkpoints_and_random_state():
    with start_fleet(fit, 3, env=ON) as machines:
        states = results(machines)
    assert "carries on alone with the same global batch" in machines[0].output
    assert "Going on with 1 machine" in "".join(machine.output for machine in machines)
    assert_one_model(states)
    with start_fleet(fit, 1, "auto", 12) as alone:
        torch.testing.assert_close(states[0], results(alone)[0], rtol=1e-4, atol=1e-4)


def train_in_a_loop(index, batch_size):
    always_lose()
    module = Regression(width=8)
    accelerator = Accelerator(cpu=True)
    model, optimizer, batches = accelerator.prepare(
        module, module.configure_optimizers(), loader(batch_size, 250)
    )
    for _ in range(3):
        for batch in batches:
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.mse_loss(model(batch[0]), batch[1]))
            optimizer.step()
    return module.state_dict()


def test_a_loop_of_ones_own_leaves_the_batch_to_rank_zero_and_all_end_with_its_result():
    with start_fleet(train_in_a_loop, 3, 4, env=ON | {ACCELERATE_MARKER: "true"}) as machines:
        states = results(machines)
    assert "m0 learns in" in machines[0].output
    assert_one_model(states)
    torch.testing.assert_close(states[0], run_fleet(train_in_a_loop, 1, 12)[0], rtol=1e-4, atol=1e-4)


def fit_until_the_cable_comes(index):
    suspension._PROBE_EVERY_SECONDS = 0.2
    planner.AUTOMATIC_INTERVALS = ()  # which might make even this link pay
    solo._price = lambda situation: 0.0

    class Paced(Regression):
        was_alone = False

        def training_step(self, batch):
            time.sleep(0.004 * len(batch[0]))
            self.was_alone |= self.trainer.world_size == 1
            self.trainer.should_stop = self.was_alone and self.trainer.world_size == 2
            return self.loss(batch)

    module = Paced(width=300)
    trainer(max_steps=14_000, max_epochs=-1).fit(module, loader(4, 4000))
    return module.state_dict()


@pytest.mark.lab
def test_the_others_come_back_when_the_link_has_become_fast():
    with (
        Lab(2, mbit=2, shared=True) as lab,
        start_fleet(fit_until_the_cable_comes, 2, env=ON, lab=lab) as machines,
    ):
        machines[0].wait_for_output("carries on alone")
        lab.set_rate(None)
        assert_one_model(results(machines))
    assert "Pooling may pay again" in "".join(machine.output for machine in machines)
