"""What a device costs a step in copies, and what its own way of rounding costs the network."""

import math

import numpy as np
import pytest
import torch
from torch import nn

from lightning_fleet.config.settings import Settings
from lightning_fleet.pytorch.replica import TorchReplica
from lightning_fleet.training import Limits, Manager, connect
from lightning_fleet.training.data.partition import Portion
from testbed import run_fleet
from tests.pytorch.mps_stand_in import DeviceTensor

LAYERS, WIDTH, STEPS = 20, 16384, 3


class Job:
    """Layers with a weight, a bias and a statistic each, whose gradients differ by machine."""

    def __init__(self, index, place=torch.clone, *, must_repeat=False, **settings):
        self.index, self.model = index, nn.ModuleList(nn.Module() for _ in range(LAYERS))
        for layer, values in zip(self.model, torch.randn(LAYERS, WIDTH), strict=True):
            layer.weight, layer.bias = nn.Parameter(place(values)), nn.Parameter(place(values[:8].clone()))
            layer.register_buffer("statistic", place(torch.zeros(8)))
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.001, momentum=0.9, foreach=False)
        settings = Settings.resolve(compression="none", **settings)
        self.manager = Manager(
            connect(settings), settings, TorchReplica(self.model, lambda: [self.optimizer])
        )
        self.manager.admit({})
        self.manager.start(Limits(must_repeat=must_repeat))

    def step(self):
        self.manager.begin_batch()
        self.optimizer.zero_grad()
        factor = self.manager.begin_backward(portion := Portion(1 + self.index, 3))
        for layer in self.model:
            layer.statistic.add_(self.index)
        (factor * torch.stack([(each * each).sum() for each in self.model.parameters()]).sum()).backward()
        self.manager.synchronize(1.0)
        self.optimizer.step()
        self.manager.end_batch([portion])

    def values(self):
        tensors = self.model.state_dict().values()
        return np.concatenate([getattr(each, "held", each).cpu().numpy() for each in tensors])


def count_copies(index, sync_every):
    results = []
    for place in (torch.clone, lambda values: DeviceTensor(values.clone())):
        torch.manual_seed(0)
        job = Job(
            index, place, must_repeat=True, sync_every=sync_every
        )  # or times would choose the fragments
        job.step()
        DeviceTensor.crossings.clear()
        for _ in range(STEPS):
            job.step()
        copies = list(DeviceTensor.crossings)
        job.manager.align()
        results.append(job.values())
    return copies, *results


@pytest.mark.parametrize(("sync_every", "most_copies", "most_models"), [(1, 11, 2.25), (3, 4, 1.05)])
def test_a_step_copies_buckets_and_not_tensors(sync_every, most_copies, most_models):
    """A fragment is read when it leaves, and read and written when it lands. Buffers go with the last."""
    for copies, on_host, on_device in run_fleet(count_copies, 2, sync_every):
        assert 0 < len(copies) <= most_copies * STEPS
        assert sum(copies) <= most_models * on_host.nbytes * STEPS
        np.testing.assert_array_equal(on_device, on_host)


def round_differently(index, steps):
    job, traffic = Job(index), []
    for is_unlike in (False, True):
        before = job.manager.scalars()["fleet/wire_bytes"]
        for step in range(steps):
            job.step()
            for each in job.model.parameters() if is_unlike and index else ():
                each.data.copy_(torch.nextafter(each.data, torch.randn_like(each) * math.inf))
            if step % 10 == 9:  # a checkpoint
                job.manager.align()
        job.manager.mend_rounding()
        traffic.append(job.manager.scalars()["fleet/wire_bytes"] - before)
    final = job.values()
    job.model[-1].weight.data[0] += index
    job.manager.align()
    return traffic, final, job.values()


@pytest.mark.drifts
def test_mending_rounding_is_a_small_part_of_the_traffic_and_more_than_rounding_is_mended_at_once():
    (sent, final, nudged), (other_sent, other_final, other_nudged) = run_fleet(round_differently, 2, 40)
    alike, unlike = np.add(sent, other_sent)
    assert alike < unlike < 1.06 * alike
    np.testing.assert_array_equal(final, other_final)
    np.testing.assert_array_equal(nudged, other_nudged)


def train_on_real_device(index, device, sync_every):
    torch.manual_seed(0)
    job = Job(index, lambda values: values.to(device, copy=True), sync_every=sync_every)
    for _ in range(STEPS):
        job.step()
    job.manager.align()
    job.manager.mend_rounding()
    return job.values()


def beside_a_cpu(index, device, sync_every):
    return [train_on_real_device(index, each, sync_every) for each in ("cpu", device if index else "cpu")]


@pytest.mark.drifts
@pytest.mark.parametrize("sync_every", [1, 3])
@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_a_real_device_and_a_cpu_end_with_one_model(device, sync_every):
    if not getattr(torch, device).is_available():
        pytest.skip(f"needs a {device} device")
    (reference, on_cpu), (_, on_device) = run_fleet(beside_a_cpu, 2, device, sync_every)
    np.testing.assert_array_equal(on_device, on_cpu)
    np.testing.assert_allclose(on_device, reference, atol=1e-5)
