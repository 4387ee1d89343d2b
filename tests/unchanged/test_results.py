"""Results are whole: every row once and in order, also when a machine is lost on the way."""

import lightning as L
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import BasePredictionWriter
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from lightning_fleet import PeerError
from lightning_fleet.testing import run_fleet
from tests.lightning.parts import Regression, loader, trainer
from tests.unchanged.parts import (
    LAUNCHED,
    UNEQUAL,
    accelerator,
    assert_as_on_one_machine,
    batch_size,
    die_if,
    fabric,
    strategy,
    survivors,
)

ROWS = 61
ALL = list(range(ROWS))
OUTPUTS = []


class Streamed(IterableDataset):
    def __iter__(self):
        return iter(ALL)


class Echo(L.LightningModule):
    def predict_step(self, batch, batch_idx, dataloader_idx=0):
        return batch


def predictions():
    return trainer(strategy(), limit_predict_batches=12).predict(
        Echo(), [DataLoader(ALL, 4), DataLoader(ALL, 7)]
    )


def predictions_of_a_stream():
    return trainer(strategy()).predict(Echo(), DataLoader(Streamed(), 4))


def written_predictions():
    class Writer(BasePredictionWriter):
        def write_on_batch_end(self, trainer, module, prediction, indices, *_):
            self.written = [*getattr(self, "written", []), prediction, torch.tensor(indices)]

        def write_on_epoch_end(self, trainer, module, predictions, indices):
            self.written = [*predictions, *map(torch.tensor, indices[0])]

    writers = [Writer("batch"), Writer("epoch")]
    for writer in writers:
        trainer(strategy(), callbacks=[writer]).predict(Echo(), DataLoader(ALL, 4), return_predictions=False)
    return [writer.written for writer in writers]


def kept_predictions():
    class Keeping(Echo):
        def predict_step(self, batch):
            OUTPUTS.append(batch)
            return batch

    trainer(strategy()).predict(Keeping(), DataLoader(ALL, 4))
    return torch.cat(OUTPUTS)


def tallies_that_are_never_gathered():
    class Median(Regression):
        def on_validation_epoch_start(self):
            self.errors, self.count = [], 0

        def validation_step(self, batch):
            self.errors.append((self(batch[0]) - batch[1]).abs())
            self.count += len(batch[0])

        def on_validation_epoch_end(self):
            self.log_dict({"median": torch.cat(self.errors).median(), "count": float(self.count)})

    fitting = trainer(strategy())
    fitting.fit(Median(), loader(batch_size()), loader(batch_size(), ROWS))
    return dict(fitting.callback_metrics)


def tallies_that_are_gathered():
    class Gathering(L.LightningModule):
        def on_test_start(self):
            self.rows, self.count = [], 0

        def test_step(self, batch):
            self.rows.append(batch)
            self.count += len(batch)

        def on_test_epoch_end(self):
            rows = self.all_gather(torch.cat(self.rows)).flatten()
            self.found = rows.sort().values, self.all_gather(self.count).sum()

    trainer(strategy()).test(module := Gathering(), DataLoader(ALL, batch_size(3)), verbose=False)
    return module.found


def metrics_computed_after_the_call():
    class Measuring(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.total, self.rows = torchmetrics.SumMetric(), torchmetrics.CatMetric(compute_on_cpu=True)

        def test_step(self, batch):
            self.total.update(batch)
            self.rows.update(batch)

    module, found = Measuring(), []
    for _ in range(2):
        trainer(strategy()).test(module, DataLoader(ALL, batch_size()), verbose=False)
        found += [module.total.compute(), module.rows.compute().sort().values]
    return found


def a_mean_that_is_logged_once_for_the_epoch():
    class Summing(Regression):
        def on_train_epoch_start(self):
            self.losses = []

        def training_step(self, batch):
            self.losses.append(loss := self.loss(batch))
            return loss

        def on_train_epoch_end(self):
            self.log("mean", torch.stack(self.losses).mean())

    fitting = trainer(strategy())
    fitting.fit(Summing(), loader(batch_size(), 96))
    return fitting.callback_metrics["mean"]


def test_the_trainer_gives_one_machines_results():
    found = assert_as_on_one_machine(
        predictions,
        predictions_of_a_stream,
        written_predictions,
        kept_predictions,
        tallies_that_are_never_gathered,
        tallies_that_are_gathered,
        metrics_computed_after_the_call,
        a_mean_that_is_logged_once_for_the_epoch,
        env=UNEQUAL,
    )
    assert torch.cat(found["predictions"][1]).tolist() == ALL
    assert found["tallies_that_are_gathered"][1] == ROWS


def lose_one_in(index, moment):
    class Losing(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.mean = torchmetrics.MeanMetric()

        def test_step(self, batch, number, dataloader_idx=0):
            die_if("m0", (moment, number, dataloader_idx) == ("a step", 2, 1))
            self.log("rows", float(len(batch)), reduce_fx="sum")
            self.mean.update(batch)

        def on_test_epoch_end(self):
            die_if("m0", moment == "the last hook")
            self.log("mean", self.mean.compute())

        def predict_step(self, batch, number):
            die_if("m0", number == 9)
            return batch

    if moment == "predict":
        return torch.cat(trainer().predict(Losing(), DataLoader(ALL, 4))).tolist()
    return trainer().test(Losing(), [DataLoader(ALL, 4), DataLoader(Streamed(), 4)], verbose=False)


@pytest.mark.posix
@pytest.mark.parametrize("moment", ["a step", "the last hook", "predict"])
def test_a_machine_lost_under_the_trainer_costs_no_rows(moment):
    whole = [{f"rows/dataloader_idx_{number}": ROWS, "mean": 30} for number in range(2)]
    assert survivors(lose_one_in, moment, lost=0) == [ALL if moment == "predict" else whole] * 2


def validate_without_one(index):
    class Losing(Regression):
        def validation_step(self, batch, number):
            die_if("m1", (self.current_epoch, number) == (0, 2))
            self.log("rows", float(len(batch[0])), reduce_fx="sum")

        def on_validation_end(self):
            counted.append(self.trainer.callback_metrics["rows"].item())

    counted = []
    trainer(num_sanity_val_steps=0).fit(Losing(), loader(4, 24), loader(4, ROWS))
    return counted


@pytest.mark.posix
def test_a_fit_goes_on_with_a_whole_validation():
    assert survivors(validate_without_one, lost=1) == [[ROWS, ROWS]] * 2


def lose_a_part_that_nobody_else_has(index):
    class Losing(L.LightningModule):
        def test_step(self, batch, number):
            die_if("m1", number == 2)

    with pytest.raises(PeerError, match=r"part of this evaluation is gone \(m1 crashed"):
        trainer().test(Losing(), DataLoader(ALL, 4, sampler=DistributedSampler(ALL, 2, index)), verbose=False)


@pytest.mark.posix
def test_data_split_by_rank_cannot_be_made_up_for_and_so_gives_no_result():
    survivors(lose_a_part_that_nobody_else_has, lost=1, count=2)


def own_sums():
    made, found = accelerator(), []
    for size in (3, 12):
        count, total = torch.zeros(()), torch.zeros(())
        for rows in made.prepare(DataLoader(ALL, batch_size(size))):
            count, total = count + len(rows), total + rows.sum()
        found += [made.reduce(count, "sum"), made.reduce(total / count, "mean")]
    with torch.no_grad():
        found += [
            made.reduce(rows.float().mean(), "mean")
            for rows in made.prepare(DataLoader(ALL[:60], batch_size()))
        ]
        found.append(torch.cat([made.gather(rows) for rows in made.prepare(DataLoader(ALL, batch_size(3)))]))
    return found


def reported_training_losses():
    made, model = accelerator(), Regression()
    model, optimizer, data = made.prepare(
        model, torch.optim.SGD(model.parameters(), 0.05), loader(batch_size(), 97)
    )
    losses = []
    for batch in data:
        made.backward(loss := model.loss(batch))
        optimizer.step()
        optimizer.zero_grad()
        losses.append(made.reduce(loss.detach(), "mean"))
    return losses


def test_an_accelerate_loop_reports_one_machines_figures():
    found = assert_as_on_one_machine(own_sums, reported_training_losses, env=LAUNCHED | UNEQUAL)
    assert found["own_sums"][:4] == [ROWS, 30, ROWS, 30]


def gather_without_one(index, lost, moment):
    made, inputs, labels = accelerator(), [], []
    data = made.prepare(DataLoader(Streamed() if moment == "a stream" else ALL, 4))
    for number, rows in enumerate(data):
        die_if(lost, (moment, number) in [("the last step", 5), ("a stream", 2)])
        padded = made.pad_across_processes(rows[:, None].repeat(1, 1 + int(rows[0]) % 5), dim=1)
        inputs += made.gather_for_metrics(padded)[:, 0].tolist()
        die_if(lost, (moment, number) == ("between two gathers", 2))
        labels += made.gather_for_metrics(rows.tolist(), use_gather_object=True)
    return inputs, labels


@pytest.mark.posix
@pytest.mark.parametrize(
    ("lost", "moment"), [(0, "between two gathers"), (0, "the last step"), (1, "a stream")]
)
def test_gather_for_metrics_gives_every_row_in_order_though_a_machine_is_lost(lost, moment):
    assert survivors(gather_without_one, f"m{lost}", moment, lost=lost, env=LAUNCHED) == [(ALL, ALL)] * 2


def sum_without_one(index):
    made, count, mean = fabric(), 0, torchmetrics.MeanMetric()
    for number, rows in enumerate(made.setup_dataloaders(DataLoader(ALL, 4))):
        die_if("m1", number == 3)
        count += len(rows)
        mean.update(rows)
    return made.all_reduce(count, reduce_op="sum").item(), mean.compute().item()


@pytest.mark.posix
def test_survivors_redo_the_rows_behind_a_lost_machines_own_sums():
    assert survivors(sum_without_one, lost=1) == [(ROWS, 30)] * 2


def mlx_means(index):
    import mlx.core as mx
    from mlx import nn

    from lightning_fleet import MLXFleet

    with MLXFleet(nn.Linear(1, 1).eval()) as fleet:
        count = total = 0
        for rows in fleet.shard(mx.arange(ROWS), batch_size=1):
            count, total = count + len(rows), total + rows.sum().item()
        return count, fleet.mean(total / count)


@pytest.mark.mlx
def test_mlx_counts_each_row_once():
    counts, means = zip(*run_fleet(mlx_means, 3), strict=True)
    assert (sum(counts), means) == (ROWS, (30, 30, 30))
