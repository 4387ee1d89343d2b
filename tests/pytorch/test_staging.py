from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from lightning_fleet.errors import UnsupportedError
from lightning_fleet.pytorch.staging import copy_into, from_host, to_host
from tests.pytorch.mps_stand_in import DeviceTensor

DTYPES = [
    getattr(torch, name)
    for name in "bool uint8 uint32 int8 int64 float16 bfloat16 float32 float64 complex64".split()  # noqa: SIM905
] + [torch.float8_e4m3fn, torch.float8_e5m2]
LAYOUTS = {
    "contiguous": lambda grid: grid,
    "transposed": lambda grid: grid.t(),
    "strided": lambda grid: grid[1:, ::2],
    "scalar": lambda grid: grid[1, 1],
    "empty": lambda grid: grid[:0],
}


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_values_survive_the_round_trip(dtype, layout):
    tensor = layout((torch.arange(12) % 7).reshape(3, 4).to(dtype))
    array = to_host(tensor)
    assert (array.shape, array.dtype.name) == (tensor.shape, str(dtype).removeprefix("torch."))
    assert array.flags.c_contiguous
    assert array.tolist() == tensor.tolist()

    target = layout(torch.zeros(3, 4, dtype=dtype))
    copy_into(target, array)
    assert target.tolist() == from_host(array).tolist() == tensor.tolist()
    assert from_host(array).dtype == dtype


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_contiguous_cpu_tensors_are_shared_and_stay_resizable(dtype):
    parameter = torch.nn.Parameter(torch.zeros(4, dtype=dtype))
    to_host(parameter)[1] = 3
    assert parameter.tolist() == [0, 3, 0, 0]
    parameter.untyped_storage().resize_(0)


def test_lazy_conjugates_are_resolved():
    assert to_host(torch.tensor([1 + 2j]).conj()).tolist() == [1 - 2j]


def test_writing_goes_unseen_by_autograd_and_inference_mode():
    weight = torch.ones(2, requires_grad=True)
    loss = (weight * weight).sum()
    with torch.inference_mode():
        frozen = torch.zeros(2)
        copy_into(weight, np.float32([2, 3]))
    copy_into(frozen, np.float32([4, 5]))
    loss.backward()
    assert (weight.tolist(), frozen.tolist(), to_host(frozen).tolist()) == ([2, 3], [4, 5], [4, 5])


def test_awkward_arrays_are_accepted():
    unaligned_and_read_only = np.frombuffer(b"\0" + np.float32([1, 2, 3]).tobytes(), np.float32, offset=1)
    target = torch.zeros(3)
    copy_into(target, unaligned_and_read_only)
    assert target.tolist() == [1, 2, 3]
    assert from_host(np.arange(3)[::-1]).tolist() == [2, 1, 0]


def test_sparse_tensors_are_refused_with_the_fix():
    with pytest.raises(UnsupportedError, match="to_dense"):
        to_host(torch.eye(2).to_sparse())


def test_device_copies_block_and_never_cast():
    tensor = DeviceTensor(torch.arange(6, dtype=torch.bfloat16).reshape(2, 3).t())
    assert to_host(tensor).tolist() == [[0, 3], [1, 4], [2, 5]]
    copy_into(tensor, np.arange(6, dtype=np.float64))
    assert tensor.held.tolist() == [[0, 1], [2, 3], [4, 5]]


def test_the_stand_in_enforces_its_rules():
    tensor = DeviceTensor(torch.zeros(2))
    with pytest.raises(RuntimeError, match="another thread"), ThreadPoolExecutor() as pool:
        pool.submit(to_host, tensor).result()
    with pytest.raises(RuntimeError, match="non-blocking"):
        torch.zeros(2).copy_(tensor, non_blocking=True)
    with pytest.raises(RuntimeError, match="casts"):
        torch.zeros(2, dtype=torch.float64).copy_(tensor)


@pytest.mark.parametrize("device", ["cuda", "mps"])
def test_real_devices(device):
    if not getattr(torch, device).is_available():
        pytest.skip(f"needs a {device} device")
    tensor = torch.arange(6, dtype=torch.bfloat16, device=device).reshape(2, 3).t()
    copy_into(tensor, to_host(tensor).astype(np.float64) + 1)
    assert tensor.tolist() == [[1, 4], [2, 5], [3, 6]]
