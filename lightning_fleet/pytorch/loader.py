"""A DataLoader over an indexed data set, as seen by one machine: only its share of each global batch."""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning_fleet.net import Buffer, Bytes
from lightning_fleet.pytorch import objects
from lightning_fleet.pytorch.feed import Feed
from lightning_fleet.training.dealer import Dealer, Order
from lightning_fleet.training.division import Division, Portion
from lightning_fleet.training.job import Job


class _Requests:
    """The batch sampler of the real loader, whose workers ask for indices several steps ahead."""

    def __init__(self) -> None:
        self.forecast: Iterator[list[Any]] = iter(())
        self.issued: deque[list[Any]] = deque()
        self.is_open = False

    def __iter__(self) -> Iterator[list[Any]]:
        while (indices := next(self.forecast, None)) is not None:
            self.issued.append(indices)
            yield indices
        self.is_open = False


def batch_sampler_of(loader: DataLoader[Any]) -> Any:
    return getattr(loader, _source_of_batches(loader))


def _source_of_batches(loader: DataLoader[Any]) -> str:
    """A data set that is indexed by whole lists has its BatchSampler in the place of the sampler."""
    takes_lists = loader.batch_sampler is None and isinstance(loader.sampler, BatchSampler)
    return "sampler" if takes_lists else "batch_sampler"


def with_batches(loader: DataLoader[Any], batch_sampler: object) -> DataLoader[Any]:
    """A loader like this one, of the same class, that loads other batches."""
    twin = copy.copy(loader)
    vars(twin).update({_source_of_batches(loader): batch_sampler}, in_order=True, _iterator=None)
    return twin


class SharedLoader(Feed):
    """The leader runs the user's sampler, and the dealer shares its order out."""

    dealer: Dealer

    def __init__(self, loader: DataLoader[Any], division: Division, *, training: bool) -> None:
        self._requests = _Requests()
        super().__init__(loader, with_batches(loader, self._requests), division)
        self._sampler = batch_sampler_of(loader)
        self._is_plain: bool = type(self._sampler) is BatchSampler
        self._length = len(self._sampler.sampler if self._is_plain else self._sampler)
        self.dealer = Dealer(
            division, self._length, self._sampler.batch_size if self._is_plain else 0, training=training
        )
        self._batches: Iterator[Any] = iter(())
        self._continues = False
        self.loader.generator = torch.Generator(torch.get_default_device())  # where the loader draws

    def describe(self, name: str) -> Job:
        job = {f"the length of {name}": str(self._length)}
        return job | ({f"the batch size of {name}": str(self._sampler.batch_size)} if self._is_plain else {})

    def __len__(self) -> int:
        return self.dealer.steps(len(self._sampler), drop_last=self._is_plain and self._sampler.drop_last)

    def batches(self) -> Iterator[Any]:
        for batch, portion, _ in self.with_ends(0):
            self.portions.append(portion)
            yield batch

    def with_ends(self, skip: int) -> Iterator[tuple[Any, Portion, bool]]:
        # One machine's DataLoader draws this seed before it shuffles, so draw it too and shuffle alike.
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.original.generator).item())
        self.loader.generator.manual_seed(seed + self.division.rounds.rank)
        ledger = self.dealer.ledger
        if ledger is None or not self._continues:
            ledger = self.dealer.begin_pass(self._draw, _read)
            ledger.step = min(skip, ledger.steps)
        self._continues = self._requests.is_open = False
        for hand in self.dealer.hands(ledger):
            yield self._load(hand.keys, hand.forecast), hand.portion, ledger.step == ledger.steps

    def state(self, *, live: bool) -> dict[str, Any]:
        ledger = self.dealer.ledger
        if ledger is None:
            return {}
        step, returned = ledger.committed
        state = {"order": _compact(ledger.order), "bounds": _compact(ledger.bounds)}
        state |= {"step": step, "returned": returned}
        return state | ({"live": (ledger.step, ledger.returned, ledger.outstanding)} if live else {})

    def load_state(self, state: dict[str, Any], steps_done: int) -> None:
        self.portions.clear()
        self.dealer.ledger, self._continues = None, False
        if "order" not in state:
            return
        ledger = self.dealer.ledger_for(
            (_expand(state["order"]), _expand(state["bounds"])), state["returned"]
        )
        if ledger.steps != len(self):  # the data or the batch size has changed since
            return
        ledger.step = state["step"]
        if "live" in state:
            ledger.step, ledger.returned, ledger.outstanding = state["live"]
        elif steps_done:
            # A loader that is shorter than its companions goes round several times in one epoch.
            ledger.skip_to(steps_done if steps_done <= ledger.steps else ledger.step)
        self.dealer.ledger, self._continues = ledger, steps_done > 0 and ledger.step < ledger.steps

    def _draw(self) -> Buffer:
        if self._is_plain:
            order = self.dealer.cut(list(self._sampler.sampler), len(self))
        else:
            batches = [list(batch) for batch in self._sampler]
            order = list(itertools.chain(*batches)), list(itertools.accumulate(map(len, batches), initial=0))
        return objects.dump([_compact(part) for part in order])

    def _load(self, indices: list[Any], forecast: Iterator[list[Any]]) -> Any:
        """Workers load ahead on a forecast. If the shares change, what they loaded is dropped."""
        requests = self._requests
        if not (requests.issued and requests.issued[0] == indices):
            requests.forecast = itertools.chain([indices], forecast)
            if not requests.is_open:
                requests.issued.clear()
                requests.is_open = True
                self._batches = iter(self.loader)
            else:
                for _ in range(len(requests.issued)):
                    self._next()
        return self._next()

    def _next(self) -> Any:
        batch = next(self._batches)
        self._requests.issued.popleft()
        return batch


def _read(drawn: Bytes) -> Order:
    keys, bounds = objects.load(drawn)
    return _expand(keys), _expand(bounds)


def _compact(keys: Sequence[Any]) -> Any:
    """Whole numbers as a tensor, which is small and which `torch.load(weights_only=True)` accepts."""
    try:
        return torch.tensor([key.__index__() for key in keys], dtype=torch.int32, device="cpu")
    except (AttributeError, RuntimeError):  # other keys, or too large
        return list(keys)


def _expand(keys: Any) -> list[Any]:
    return list(keys.tolist() if isinstance(keys, torch.Tensor) else keys)
