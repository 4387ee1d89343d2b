"""The manager, on a model whose weights show how each sample has counted."""

import ast
import pickletools
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import asdict

import lightning_fleet
from lightning_fleet.errors import UnsupportedError
from lightning_fleet.training import TrainingState, manager
from lightning_fleet.training.sync.local_sgd import LocalSGDSync
from testbed.simulator import Fault, Kind
from testbed.simulator.script import BATCH_SIZE
from tests.core.parts import steps, training


def test_every_sample_counts_as_on_one_machine_while_the_shares_move():
    with training(3) as (simulation, scripts):
        scripts[2].slowness = 3
        assert simulation.run_until(lambda: scripts[0].manager.shares()["m02"] < 0.3, 60)
        moved = steps(simulation)[0]
        assert simulation.run_until(lambda: steps(simulation)[0] > moved + 2, 20)
        simulation.finish()
        [weights], batch = scripts[0].model.weights, 3 * BATCH_SIZE
        expected = np.where(np.arange(len(weights)) < scripts[0].manager.step * batch, 1 / batch, 0)
        np.testing.assert_allclose(weights, expected, rtol=1e-6)


def test_a_save_between_merges_holds_every_machines_steps_and_changes_nothing():
    with training(3, sync_every=4) as (simulation, scripts):
        saver, saved = scripts[1], []

        def save():
            before = saver.model.weights.copy()
            saver.manager.show_whole_model()
            saved.extend([saver.manager.step, np.count_nonzero(saver.model.weights.all(axis=0))])
            saver.manager.show_own_model()
            np.testing.assert_array_equal(saver.model.weights, before)

        assert simulation.run_until(lambda: saver.manager.step % 4 == 1, 5, glance=0.002)
        saver.before_next_step = save
        assert simulation.run_until(lambda: saved, 10)
        assert saved[1] >= saved[0] * 3 * BATCH_SIZE
        simulation.finish()


@pytest.mark.parametrize("sync_every", [1, 2])
def test_a_snapshot_is_plain_data_and_loads_as_it_was(sync_every):
    with training(2, sync_every=sync_every) as (simulation, scripts):
        simulation.run_until(lambda: False, 3)
        state = scripts[0].manager.state([], live=True)
        loaded = TrainingState.load(state.dump(np.copy), np.copy)
        assert loaded.live == state.live
        np.testing.assert_equal(asdict(loaded.sync), asdict(state.sync))
        names = [text for _, text, _ in pickletools.genops(scripts[0].take_snapshot((), is_final=False))]
    assert not any("lightning_fleet" in name for name in names if isinstance(name, str))


def test_a_later_format_is_refused():
    with pytest.raises(UnsupportedError, match=r"format 3.*Upgrade"):
        TrainingState.load({"version": 3}, np.copy)


class FadingOuterRate(LocalSGDSync):
    """A third way, with a state of its own: each parameter's merges count for less and less."""

    def outer_step(self, parameters, steps, momenta):
        for each in parameters:
            momenta[each.name] = (
                self.context.state.outer_momentum.get(each.name, np.ones(1, np.float32)) * 0.9
            )
        return lambda name, where, delta: momenta[name] * delta


@pytest.mark.parametrize("way", [LocalSGDSync, FadingOuterRate])
def test_another_way_of_synchronising_loses_and_regains_a_machine(way, monkeypatch):
    monkeypatch.setattr(manager, "synchronizer_for", way)
    with training(3, sync_every=2) as (simulation, scripts):
        simulation.inject(Fault(Kind.SLEEP, 0, seconds=8, machines=(0,)))
        assert simulation.run_until(lambda: len(scripts[1].rounds.members) == 2, 8)
        assert simulation.recover() is not None
        simulation.finish()


def test_no_integration_reaches_through_the_rounds_or_the_manager():
    package, found = Path(lightning_fleet.__file__).parent, []
    for folder in ("accelerate", "lightning", "mlx", "pytorch", "recipes"):
        for file in (package / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Attribute) and ast.unparse(node.value).endswith(
                    ("rounds", "manager")
                ):
                    found += [(file.name, node.attr)] * (node.attr == "participant" or node.attr[0] == "_")
    assert found == []
