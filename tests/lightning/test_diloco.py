"""Local steps between merges."""

import copy
import gc

import lightning as L
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils import parameters_to_vector

from lightning_fleet.training.sync.averaging import Contribution
from lightning_fleet.training.sync.diloco import OUTER_MOMENTUM, OUTER_RATE
from testbed import run_fleet
from tests.lightning.parts import Regression, assert_one_model, dataset, loader, run_cases, trainer


def local(steps, compression="2bit"):
    return {"MACFLEET_SYNC_EVERY": steps, "MACFLEET_COMPRESSION": compression, "MACFLEET_BALANCE": "off"}


class Wide(Regression):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.003)


def fit(index, steps, width=None, deterministic=False):
    module = Regression(seed=index) if width is None else Wide(width, seed=index)
    fitting = trainer(max_steps=steps, max_epochs=-1, deterministic=deterministic)
    fitting.fit(module, loader(8, 800))
    return module.state_dict(), fitting.strategy.call.manager.scalars()["fleet/wire_bytes"]


def by_hand(steps, every, turns):
    """Two machines. A tensor leaves at its turn and lands a step late. Short intervals get the mean."""
    first, data = Regression(), dataset(800)
    modules = [first, copy.deepcopy(first)]
    optimizers = [module.configure_optimizers() for module in modules]
    pairs = list(zip(*(module.parameters() for module in modules), strict=True))
    anchors, momenta, corrections = [pair[0].detach().clone() for pair in pairs], [0] * len(pairs), {}
    for step in range(1, steps + 1):
        for index, (module, optimizer) in enumerate(zip(modules, optimizers, strict=True)):
            optimizer.zero_grad()
            module.loss(data[16 * step - 16 + 8 * index : 16 * step - 8 + 8 * index]).backward()
            optimizer.step()
        for at, pair in enumerate(pairs):
            for tensor, correction in zip(pair, corrections.pop(at, (0, 0)), strict=True):
                tensor.data += correction
            if step % every == turns[at] % every or step == steps:
                delta = anchors[at] - (pair[0].data + pair[1].data) / 2
                if step >= every and step % every == turns[at] % every:
                    momentum = momenta[at] * OUTER_MOMENTUM + delta
                    delta, momenta[at] = (
                        OUTER_RATE * (momentum * OUTER_MOMENTUM + delta),
                        momentum.bfloat16().float(),
                    )
                anchors[at] = anchors[at] - delta
                corrections[at] = [anchors[at] - tensor.data for tensor in pair]
    return dict(zip(first.state_dict(), anchors, strict=True))


def test_it_is_nesterov_on_the_mean_delta_of_each_fragment_in_turn_merged_a_step_late():
    states = [state for state, _ in run_fleet(fit, 2, 14, None, True, env=local(3, "none"))]
    assert_one_model(states)
    # The second matrix has most of the values, and so the second turn too.
    torch.testing.assert_close(states[0], by_hand(14, 3, turns=[1, 1, 1, 3, 3, 3]), rtol=0, atol=2e-4)


def test_quantised_deltas_learn_on_a_sliver_of_the_bytes():
    states, sent = zip(*run_fleet(fit, 3, 150, 512, env=local(10)), strict=True)
    assert_one_model(states)
    module, held_out = Regression(512), dataset(500, seed=1).tensors
    before = module.loss(held_out)
    module.load_state_dict(states[0])
    assert module.loss(held_out) < 0.8 * before
    ring = 150 * 4 * sum(each.numel() for each in module.parameters()) * 4 / 3
    assert max(sent) < ring / 70


def fit_and_validate(index):
    seen = []

    class Watched(Regression):
        def on_train_batch_start(self, batch, batch_idx):
            self.net[0].requires_grad_(self.current_epoch > 0 or batch_idx >= 8)  # between two merges

        def on_validation_start(self):
            seen.append(parameters_to_vector(self.parameters()).detach())

    module = Watched()
    module.net.insert(1, nn.BatchNorm1d(96))
    trainer(val_check_interval=7, accumulate_grad_batches=2).fit(module, loader(4, 200), loader(50))
    return {"validated": torch.stack(seen), **module.state_dict()}


def test_validation_sees_one_model_from_its_first_hook_and_with_layers_thawed_late():
    assert_one_model(run_fleet(fit_and_validate, 2, env=local(3)))


def save_then_resume(index):
    momenta = []

    class Watch(L.Callback):
        def on_train_batch_end(self, trainer, *_):
            momentum = trainer.strategy.call.manager.state([]).sync.outer_momentum
            momenta.append(momentum and torch.tensor(momentum["head.weight"].astype("float32")))

    def fit(module, **arguments):
        saver = ModelCheckpoint("saved", "{step}", every_n_train_steps=8, save_top_k=-1)
        fitting = trainer(
            max_steps=20, callbacks=[Watch(), saver], enable_checkpointing=True, deterministic=True
        )
        fitting.fit(module, loader(8, 800), **arguments)
        return module.state_dict()

    whole = fit(Regression())
    resumed = fit(Regression(seed=1), ckpt_path="saved/step=8.ckpt")
    assert len(momenta) == 20 + 12
    torch.testing.assert_close(momenta[20], momenta[8])
    return whole, resumed


def test_a_checkpoint_resumes_with_the_outer_momentum():
    whole, resumed = zip(*run_fleet(save_then_resume, 2, env=local(3, "none")), strict=True)
    assert_one_model(resumed)
    start = Regression().state_dict()
    for name, weights in whole[0].items():  # not equal: each machine's own momentum is not kept
        assert (resumed[0][name] - weights).norm() < 0.5 * (weights - start[name]).norm()


def count_live_gradients(index):
    gc.disable()
    seen = []

    class Watched(Regression):
        def on_before_optimizer_step(self, optimizer):
            seen.append(StorageWeakRef(self.head.weight.grad.untyped_storage()))

    fitting = trainer(max_steps=12)
    fitting.fit(Watched(), loader(8, 800))
    sums = sum(type(each) is Contribution for each in gc.get_objects())
    return sum(not storage.expired() for storage in seen), sums


@pytest.mark.parametrize("every", [1, 2])
def test_old_gradients_and_deltas_are_freed_without_the_collector(every):
    for gradients, sums in run_fleet(count_live_gradients, 2, env=local(every, "none")):
        assert gradients <= 1
        assert sums == 0


def fit_the_head(index):
    module = Regression(width=1000)
    module.net.requires_grad_(False)
    fitting = trainer(max_steps=20)
    fitting.fit(module, loader(8, 800))
    return fitting.strategy.call.rounds.participant.fleet.mesh.bytes_sent


@pytest.mark.parametrize("every", [1, 5])
def test_frozen_weights_that_match_never_travel(every):
    assert max(run_fleet(fit_the_head, 2, env=local(every, "none"))) < 1e6  # of 4 MB; the probe is most


def stop_on_one_machine(index, hook):
    module = Regression()
    when = {"on_train_batch_end": 6, "on_validation_end": 5, "on_train_epoch_end": 13}[hook]

    def wish(*_):
        module.trainer.should_stop |= index == 1 and module.global_step == when

    setattr(module, hook, wish)
    fitting = trainer(
        val_check_interval=5, deterministic=True
    )  # so that the fragments do not follow the clock
    fitting.fit(module, loader(4), loader(50))
    return fitting.global_step


def test_one_machines_wish_to_stop_stops_all():
    wishes = [
        ("on_train_batch_end", 1),
        ("on_train_batch_end", 5),
        ("on_validation_end", 1),
        ("on_train_epoch_end", 5),
    ]
    steps = run_cases(stop_on_one_machine, 2, [(local(every, "none"), hook) for hook, every in wishes])
    assert steps == [[7, 7], [7, 7], [5, 5], [13, 13]]


def fit_with_a_growing_cache(index):
    class Caching(Regression):
        def training_step(self, batch):
            self.table = torch.arange(4.0 + index * self.global_step)
            return self.loss(batch)

    module = Caching()
    module.register_buffer("table", torch.arange(4.0), persistent=False)
    fitting = trainer()
    fitting.fit(module, loader(4))
    fitting.test(module, loader(4), verbose=False)
    return module.state_dict()


def test_a_buffer_that_grows_on_one_machine_is_its_own_affair():
    for states in run_cases(fit_with_a_growing_cache, 2, [(local(every, "none"),) for every in (1, 5)]):
        assert_one_model(states)
