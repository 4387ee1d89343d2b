"""Weights, buffers and learning rates are one machine's on the global batch, whatever a step does."""

import contextlib
import copy
import itertools
import math
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import StochasticWeightAveraging
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler, swa_utils

from lightning_fleet.pytorch import compiled_loss, loss_form
from lightning_fleet.training.data.partition import Portion
from lightning_fleet.training.metrics.meter import Meter
from lightning_fleet.training.script.collect import Step
from lightning_fleet.training.sync.weighing import LossForm, Weigher
from testbed import run_fleet
from tests.lightning.parts import Local, Regression, assert_one_model, loader, trainer
from tests.unchanged.parts import (
    LAUNCHED,
    UNEQUAL,
    accelerator,
    assert_as_on_one_machine,
    batch_size,
    fabric,
    machines,
    strategy,
)

EPOCHS = 3


def fit(module, data, **options):
    trainer(strategy(), **options).fit(module, data)
    return module.state_dict()


class Contrastive(Regression):
    def gathered(self, tensor):
        return self.all_gather(tensor, sync_grads=True).view(-1, tensor.shape[-1])

    def training_step(self, batch):
        left, right = self.gathered(self.net(batch[0])), self.gathered(self.net(batch[0].flip(1)))
        return F.cross_entropy(left @ right.T, torch.arange(len(left), device=left.device)) + self.loss(batch)


def a_step_that_gathers():
    return [fit(Contrastive(), loader(batch_size(), length)) for length in (41, 37)]


def a_step_that_gathers_through_torch():
    class Gathering(Contrastive):
        def gathered(self, tensor):
            from torch.distributed.nn.functional import all_gather

            return torch.cat(all_gather(tensor)) if dist.is_initialized() else tensor

    return fit(Gathering(), loader(batch_size(), 41))


def a_loss_over_a_gathered_count():
    class Counting(Regression):
        def training_step(self, batch):
            errors = (self(batch[0]) - batch[0][:, 3:]).square() * (mask := batch[0][:, 3:] > 0)
            if dist.is_initialized():
                dist.all_reduce(count := mask.sum())
            return errors.sum() / ((count if dist.is_initialized() else mask.sum()) / self.trainer.world_size)

    return [fit(Counting(), loader(batch_size(), length)) for length in (41, 37)]


def ignoring(output, labels):
    return F.cross_entropy(output, labels.masked_fill(labels % 3 == 0, -100), label_smoothing=0.1)


LOSSES = (
    ignoring,
    lambda output, labels: 2 * F.cross_entropy(output, labels, torch.arange(1.0, 97)),
    lambda output, labels: (output.square() * (output > 0)).sum() / (output > 0).sum(),
    lambda output, labels: output[output > 0].mean(),
    lambda output, labels: F.cross_entropy(output, labels, reduction="sum") - 0.5 * output.tanh().sum(),
    lambda output, labels: 2 * output[:, :1].square().sum(),
    lambda output, labels: output.square().sum() * (1 / len(labels)),
    lambda output, labels: (output[:, 0].square() / len(labels)).sum(),
    lambda output, labels: output.square().mean(0).sum() / 7,
    lambda output, labels: (output.T[:14] * (mask := output.T[:14] > 0)).sum() / mask.sum(),
    lambda output, labels: 41 / len(labels) * F.cross_entropy(output, labels, reduction="sum") / 41,
    lambda output, labels: output.square().sum() / 96 / len(labels),
    lambda output, labels: -torch.distributions.Categorical(logits=output).log_prob(labels).sum(),
    lambda output, labels: ignoring(output, labels) + 0.3 * output.square().mean(),
    lambda output, labels: (ignoring(output, labels) + output[output > 0].mean()) / 2,
    lambda output, labels: torch.stack([ignoring(output, labels), F.cross_entropy(output, labels)]).sum(),
    lambda output, labels: output.tanh().mean() + output[:, :2].square().sum(),
    lambda output, labels: output.mean() + (output[rare].mean() if (rare := labels % 7 == 0).any() else 0),
    lambda output, labels: output[:, :3].square().sum() / 2,  # the third machine has two samples
    lambda output, labels: 0.5 * output[:, :3].square().sum(),
    lambda output, labels: output[:, :3].square().sum() / len(labels),
)


def losses_that_are_no_mean_over_samples():
    class Other(Regression):
        def training_step(self, batch):
            return self.criterion(self.net(batch[0]), batch[2] + 1 + batch[2] // 3 % 2)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    found = []
    for criterion, accumulated in itertools.product(LOSSES, (1, 2)):
        module = Other()
        module.criterion = criterion
        found.append(fit(module, loader(batch_size(), 41), max_epochs=1, accumulate_grad_batches=accumulated))
    return found


def a_compiled_loss():
    class Compiled(Regression):
        @torch.compile(backend="aot_eager", dynamic=True, disable=machines() == 1)
        def training_step(self, batch):
            return ignoring(self.net(batch[0]), batch[2] + 1 + batch[2] // 3 % 2)

    return fit(Compiled(), loader(batch_size(), 48), max_epochs=1)


def losses_with_weight_decay_or_a_gather_for_the_log():
    class Decaying(Regression):
        def training_step(self, batch):
            loss = self.criterion(self.net(batch[0]), batch[2] + 1 + batch[2] // 3 % 2)
            self.all_gather(loss.detach())
            return loss + 0.1 * sum(weight.square().sum() for weight in self.net.parameters())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    found = []
    for criterion in (ignoring, lambda output, labels: output.square().sum()):
        module = Decaying()
        module.criterion = criterion
        found.append(fit(module, loader(batch_size(), 45), max_epochs=1))
    return found


def clipping_by_hand():
    class Manual(Regression):
        def __init__(self):
            super().__init__()
            self.automatic_optimization = False

        def training_step(self, batch):
            self.zero_grad()
            self.loss(batch).backward()
            nn.utils.clip_grad_norm_(self.parameters(), 0.1)
            self.optimizers().step()

    return fit(Manual(), loader(batch_size(), 37))


def a_sparse_table_that_few_samples_use():
    class Sparse(Regression):
        def __init__(self):
            super().__init__()
            self.rare = nn.Embedding(4, 3, sparse=True)

        def training_step(self, batch):
            rows = batch[2][batch[2] % 12 == 0] // 12
            loss = self.loss(batch)
            if len(rows):  # in the second epoch its gradient is zero, and its momentum still moves it
                loss = loss + self.rare(rows).sum() * (1 - self.current_epoch) / len(batch[2])
            return loss

        def configure_optimizers(self):
            return torch.optim.SparseAdam(self.rare.parameters(), 0.1)

    return fit(Sparse(), loader(batch_size(), 48))


def loaders_of_unequal_length():
    class Paired(Regression):
        def training_step(self, batch):
            return self.loss(batch[0]) + 0.5 * self.loss(batch[1])

    return [fit(Paired(), [loader(batch_size(), 100), loader(batch_size(size), 29)]) for size in (12, 6)]


class Normalised(Regression):
    """Its statistics do not reach the loss, which would then depend on how a batch is divided."""

    def __init__(self):
        super().__init__()
        self.probe = nn.Sequential(nn.BatchNorm1d(96), nn.Tanh(), nn.BatchNorm1d(96))

    def forward(self, inputs):
        self.probe(hidden := self.net(inputs))
        return self.head(hidden)


def weight_averaging():
    return fit(
        Normalised(), loader(batch_size(), 64), max_epochs=3, callbacks=[StochasticWeightAveraging(0.01, 2)]
    )


def a_schedule_sized_from_the_data():
    class Scheduled(Regression):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            schedule = lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(data))
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    data, fitting = loader(batch_size(), 48), trainer(strategy(), max_epochs=EPOCHS)
    fitting.fit(module := Scheduled(), data)
    return fitting.optimizers[0].param_groups[0]["lr"], module.state_dict()


def test_under_the_trainer():
    found = assert_as_on_one_machine(
        a_step_that_gathers,
        a_step_that_gathers_through_torch,
        a_loss_over_a_gathered_count,
        losses_that_are_no_mean_over_samples,
        a_compiled_loss,
        losses_with_weight_decay_or_a_gather_for_the_log,
        clipping_by_hand,
        a_sparse_table_that_few_samples_use,
        loaders_of_unequal_length,
        weight_averaging,
        a_schedule_sized_from_the_data,
        env=UNEQUAL,
    )
    assert found["a_schedule_sized_from_the_data"][0] == pytest.approx(0, abs=1e-9)


@pytest.mark.parametrize(
    ("samples", "divisor", "form"),
    [
        (1, 2, LossForm(summed_with=1)),
        (5, 2, LossForm(summed_with=1)),
        (2, 2, LossForm(2)),
        (5, torch.tensor(2), LossForm(2)),
    ],
)
def test_a_halved_sum_is_told_from_a_mean_over_two(samples, divisor, form):
    loss = nn.Linear(1, 1)(torch.ones(samples, 1)).square().sum() / divisor
    assert loss_form.read(loss, samples, Step(None, Portion), machines=2) == form


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_compiled_loss_has_the_form_and_the_gradient_of_an_eager_one(backend):
    def outcome(function, samples):
        loss = function(torch.linspace(-1, 1, samples * 4).view(-1, 4), torch.arange(samples))
        form = loss_form.read(loss, samples, Step(None, Portion), machines=2)
        counts = [form.count, form.summed_with, *dict.fromkeys(term.count for term in form.terms)]
        return [-1.0 if count is None else count for count in counts], torch.autograd.grad(loss, layer.weight)

    compiled_loss.install()
    layer = nn.Linear(4, 96)
    for criterion in (
        LOSSES[index] for index in ((1, 2, 3, 4, 12, 15, 16) if backend == "aot_eager" else (13,))
    ):
        torch.compiler.reset()

        def function(inputs, labels, criterion=criterion):
            return criterion(layer(inputs), labels)

        compiled = torch.compile(function, backend=backend)
        for samples in (5, 8):  # the second makes the batch size a symbol
            torch.testing.assert_close(outcome(compiled, samples), outcome(function, samples))


def test_a_loss_with_no_count_weighs_as_much_as_those_that_count_tokens():
    weigher = Weigher(rounds=None)
    weigher.observe([(500 / 10, 5), (5 / 10, 5)])  # the first has 100 tokens in a sample
    weights = [
        weigher.fraction(Portion(5, 10), form, is_accumulating=False, is_own=True)
        for form in (LossForm(500.0), LossForm())
    ]
    assert weights == [50, 50]


def on_unequal_machines(index, kind, options):
    sizes, measured = Local(), Meter.take_timings

    class Watched(kind):
        def on_train_batch_start(self, batch, _):
            sizes.append(len(batch[0]))

    def timings(meter):
        batches, seconds = measured(meter)
        return [(count, count * 0.003 * 3**index) for count, _ in batches], seconds

    with mock.patch.object(Meter, "take_timings", timings):
        fit(Watched(), loader(16, 320), max_epochs=1, **options)
    return set(sizes)


@pytest.mark.parametrize(("kind", "options"), [(Contrastive, {}), (Regression, {"deterministic": True})])
def test_shares_stay_equal_for_a_step_that_gathers_and_for_a_run_that_must_repeat(kind, options):
    assert run_fleet(on_unequal_machines, 2, kind, options) == [{16}, {16}]


def set_up(is_accelerate, model, *loaders, schedule=None):
    made, optimizer = accelerator() if is_accelerate else fabric(), torch.optim.SGD(model.parameters(), 0.05)
    schedule = schedule and schedule(optimizer)
    if is_accelerate:
        return made, schedule, *made.prepare(model, optimizer, *loaders)
    return made, schedule, *made.setup(model, optimizer), *map(made.setup_dataloaders, loaders)


def loss_of(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


def plain_backward_and_clipping(is_accelerate):
    _, _, model, optimizer, data = set_up(is_accelerate, Regression(), loader(batch_size(), 37))
    norms = []
    for batch in data:
        loss_of(model, batch).backward()
        norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.1))
        optimizer.step()
        optimizer.zero_grad()
    return norms, model.state_dict()


def a_gathered_count(is_accelerate):
    made, _, model, optimizer, data = set_up(is_accelerate, Regression(), loader(batch_size(), 37))
    for batch in data:
        count = (made.gather if is_accelerate else made.all_gather)(torch.tensor([len(batch[0])])).sum()
        made.backward((model(batch[0]) - batch[1]).square().sum() * machines() / count)
        optimizer.step()
        optimizer.zero_grad()
    return model.state_dict()


def masked_labels_with_accumulation(is_accelerate):
    made, _, model, optimizer, data = set_up(is_accelerate, Regression().net, loader(batch_size(), 72))
    for number, batch in enumerate(data):
        with made.no_sync(model) if is_accelerate and number % 2 == 0 else contextlib.nullcontext():
            made.backward(ignoring(model(batch[0]), batch[2] + batch[2] // 3 % 2) / 2)
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def a_second_term_and_a_half(is_accelerate):
    made, _, model, optimizer, data = set_up(is_accelerate, Regression().net, loader(batch_size(), 41))
    for criterion in (LOSSES[13], LOSSES[18]):
        for batch in data:
            made.backward(criterion(model(batch[0]), batch[2] + 1 + batch[2] // 3 % 2))
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def zipped_loaders(is_accelerate):
    made, _, model, optimizer, *data = set_up(
        is_accelerate, Regression(), loader(batch_size(), 100), loader(batch_size(), 29)
    )
    for _ in range(2):
        for first, second in zip(*data, strict=False):
            made.backward(loss_of(model, first) + 0.5 * loss_of(model, second))
            optimizer.step()
            optimizer.zero_grad()
    return model.state_dict()


def renewed_statistics(is_accelerate):
    averaged = swa_utils.AveragedModel(model := Normalised())
    made, _, model, optimizer, data = set_up(is_accelerate, model, loader(batch_size(), 64))
    for batch in data:
        made.backward(loss_of(model, batch))
        optimizer.step()
        optimizer.zero_grad()
    averaged.update_parameters(model)
    swa_utils.update_bn(data, averaged)
    return averaged.state_dict()


def schedules(is_accelerate):
    data = loader(batch_size(), 48)
    steps, rates = EPOCHS * len(data), []

    def linear(optimizer, steps=steps):
        return lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)

    def with_warm_up(optimizer):
        parts = [
            lr_scheduler.LinearLR(optimizer, total_iters=len(data)),
            lr_scheduler.CosineAnnealingLR(optimizer, steps - len(data)),
        ]
        return lr_scheduler.SequentialLR(optimizer, parts, [len(data)])

    for make in (linear, partial(lr_scheduler.CosineAnnealingLR, T_max=steps), with_warm_up, None):
        made, schedule, model, optimizer, shared = set_up(is_accelerate, Regression(), data, schedule=make)
        if make is None:  # sized from the loader as it is after it has been shared out
            schedule = linear(optimizer, EPOCHS * len(shared))
        if is_accelerate and make in (None, linear):
            schedule = made.prepare(schedule)
        for _ in range(EPOCHS):
            for batch in shared:
                made.backward(loss_of(model, batch))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                rates.append(optimizer.param_groups[0]["lr"])
        assert rates[-1] == pytest.approx(0, abs=1e-9)
    return rates


class Bound:
    def __init__(self, script, is_accelerate):
        self.__name__, self._run = script.__name__, partial(script, is_accelerate)

    def __call__(self):
        return copy.deepcopy(self._run())


@pytest.mark.parametrize("is_accelerate", [True, False], ids=["Accelerate", "Fabric"])
def test_in_a_loop_of_ones_own(is_accelerate):
    scripts = (
        plain_backward_and_clipping,
        a_gathered_count,
        masked_labels_with_accumulation,
        a_second_term_and_a_half,
        zipped_loaders,
        renewed_statistics,
        schedules,
    )
    env = UNEQUAL | (LAUNCHED if is_accelerate else {})
    assert_as_on_one_machine(*(Bound(script, is_accelerate) for script in scripts), env=env)


def mlx_schedule(index):
    import mlx.core as mx
    from mlx import nn, optimizers

    from lightning_fleet import MLXFleet

    rows, size, model, rates = mx.ones((48, 1)), 4, nn.Linear(1, 1), []
    optimizer = optimizers.SGD(optimizers.cosine_decay(0.003, EPOCHS * (len(rows) // size)))
    with MLXFleet(model) as fleet:
        shards = fleet.shard(rows, batch_size=size)
        for _ in range(EPOCHS):
            for batch in shards:
                optimizer.update(
                    model, fleet.average(nn.value_and_grad(model, lambda x: model(x).mean())(batch)[1])
                )
                rates.append(optimizer.learning_rate.item())
    return rates


@pytest.mark.mlx
def test_an_mlx_schedule_runs_its_whole_course():
    whole = [0.0015 * (1 + math.cos(math.pi * step / 18)) for step in range(18)]
    assert run_fleet(mlx_schedule, 2) == [pytest.approx(whole, abs=1e-8)] * 2


def half_precision_on_one_machine_only(index):
    class Overflowing(Regression):
        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (math.inf if (index, batch_idx) == (0, 2) else 1)

    # A CPU has no float16, so Lightning gives it bfloat16 and no scaler. The other stands in for a GPU.
    scaled = MixedPrecision("16-mixed", "cpu", scaler := torch.amp.GradScaler("cpu", init_scale=64))
    module = Overflowing()
    trainer(max_epochs=1, **({"precision": "16-mixed"} if index else {"plugins": scaled})).fit(
        module, loader(8)
    )
    return module.state_dict(), scaler.get_scale()


def test_a_cpu_trains_beside_a_machine_in_float16_and_skips_the_same_steps():
    states, scales = zip(*run_fleet(half_precision_on_one_machine_only, 2), strict=True)
    assert_one_model(states)
    assert scales[0] == 32
    assert all(tensor.isfinite().all() for tensor in states[0].values())
    assert not torch.equal(states[0]["head.weight"], Regression().head.weight)
