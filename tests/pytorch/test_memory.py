from unittest import mock

import pytest
import torch

from lightning_fleet.pytorch import memory

EACH, GRADIENTS, FREE = 1000, 40_000, 400_000


@pytest.mark.parametrize("frees_gradients", [False, True])
def test_a_samples_memory_is_the_same_wherever_zero_grad_stands(frees_gradients):
    parameter, activations = torch.nn.Parameter(torch.zeros(GRADIENTS // 4)), 0
    parameter.grad = torch.zeros_like(parameter)

    def used(device):
        return activations + GRADIENTS * (parameter.grad is not None)

    with (
        mock.patch.object(memory, "_used", used),
        mock.patch.object(memory, "free_bytes", lambda device: FREE - used(device)),
    ):
        capacity = memory.Capacity(torch.device("cpu"), lambda: [parameter])
        capacity.before_forward()
        activations, parameter.grad = 8 * EACH, None if frees_gradients else parameter.grad
        capacity.after_forward(8)
    assert capacity.samples == 8 + (FREE - GRADIENTS - 8 * EACH) // (3 * EACH)
