"""A DataLoader over an indexed data set, as seen by one machine: only its share of each global batch."""

from __future__ import annotations

import copy
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning_fleet.net import PeerId
from lightning_fleet.pytorch import objects
from lightning_fleet.pytorch.feed import Feed
from lightning_fleet.training.division import Division, Portion
from lightning_fleet.training.job import Job
from lightning_fleet.training.ledger import Ledger

_LEAST_IN_TRAINING = 2  # BatchNorm cannot train on one sample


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


def with_batches(loader: DataLoader[Any], batch_sampler: object) -> DataLoader[Any]:
    """A loader like this one, of the same class, that loads other batches."""
    twin = copy.copy(loader)
    vars(twin).update(batch_sampler=batch_sampler, in_order=True, _iterator=None)
    return twin


class SharedLoader(Feed):
    """The leader runs the user's sampler, and the ledger deals its order out. Nothing is padded."""

    def __init__(self, loader: DataLoader[Any], division: Division, *, training: bool) -> None:
        self._requests = _Requests()
        super().__init__(loader, with_batches(loader, self._requests), division)
        self._training = training
        self._sampler: Any = loader.batch_sampler
        self._is_plain = type(self._sampler) is BatchSampler
        self._batches: Iterator[Any] = iter(())
        self.ledger: Ledger | None = None
        self._continues = False
        self.loader.generator = torch.Generator()

    def describe(self) -> Job:
        job = {"length": str(len(self._sampler.sampler if self._is_plain else self._sampler))}
        return job | ({"batch size": str(self._sampler.batch_size)} if self._is_plain else {})

    def __len__(self) -> int:
        batches, span = len(self._sampler), self.division.span
        return batches // span if self._is_plain and self._sampler.drop_last else -(-batches // span)

    def batches(self) -> Iterator[Any]:
        division, me = self.division, self.division.rounds.me
        # One machine's DataLoader draws this seed before it shuffles, so draw it too and shuffle alike.
        seed = int(torch.empty((), dtype=torch.int64).random_(generator=self.original.generator).item())
        self.loader.generator.manual_seed(seed + division.rounds.rank)
        if self.ledger is None or not self._continues:
            self.ledger = self._new_ledger()
        ledger, shares = self.ledger, division.shares
        self._continues = self._requests.is_open = False
        while ledger.step < ledger.steps:
            if self._training:
                shares, ledger.even_tail = division.shares, not division.is_fixed
                ledger.limits = dict(division.limits) if self.global_batch_size == division.batch_size else {}
            hands = ledger.deal(shares)
            batch = self._load(self._indices(hands), map(self._indices, ledger.forecast(shares)))
            self.portions.append(Portion(len(hands.get(me, ())), sum(map(len, hands.values()))))
            yield batch

    @property
    def global_batch_size(self) -> int:
        """Zero if a custom sampler composes the batches, which are then better left whole."""
        return (
            min(self._sampler.batch_size * self.division.span, len(self._sampler.sampler))
            if self._is_plain
            else 0
        )

    @property
    def least(self) -> int:
        is_roomy = not self._is_plain or self.global_batch_size >= _LEAST_IN_TRAINING * self.division.span
        return _LEAST_IN_TRAINING if self._training and is_roomy else 1

    def state(self, *, live: bool) -> dict[str, Any]:
        if self.ledger is None:
            return {}
        ledger = self.ledger
        step, returned = ledger.committed
        state = {"order": _compact(ledger.order), "bounds": _compact(ledger.bounds)}
        state |= {"step": step, "returned": returned}
        return state | ({"live": (ledger.step, ledger.returned, ledger.outstanding)} if live else {})

    def load_state(self, state: dict[str, Any], steps_done: int) -> None:
        self.portions.clear()
        self.ledger, self._continues = None, False
        if "order" not in state:
            return
        ledger = self._ledger_for(_expand(state["order"]), _expand(state["bounds"]), state["returned"])
        if ledger.steps != len(self):  # the data or the batch size has changed since
            return
        ledger.step = state["step"]
        if "live" in state:
            ledger.step, ledger.returned, ledger.outstanding = state["live"]
        elif steps_done:
            # A loader that is shorter than its companions goes round several times in one epoch.
            ledger.skip_to(steps_done if steps_done <= ledger.steps else ledger.step)
        self.ledger, self._continues = ledger, steps_done > 0 and ledger.step < ledger.steps

    def _new_ledger(self) -> Ledger:
        entry = self.division.rounds.broadcast("the order of the data", lambda: objects.dump(self._draw()))
        self.division.seat(entry.members)
        order, bounds = map(_expand, objects.load(entry.results[0]))
        # Samples lost at the very end of a pass are owed to the next.
        return self._ledger_for(
            order, bounds, list(dict.fromkeys(self.ledger.returned)) if self.ledger else []
        )

    def _ledger_for(self, order: Sequence[Any], bounds: Sequence[int], returned: list[Any]) -> Ledger:
        span, keeps_batches = self.division.span, not self._is_plain
        return Ledger(order, bounds, span, self.least, keeps_batches, returned=returned)

    def _draw(self) -> tuple[Any, Any]:
        if not self._is_plain:
            batches = [list(batch) for batch in self._sampler]
            order = list(itertools.chain(*batches))
            return _compact(order), _compact(list(itertools.accumulate(map(len, batches), initial=0)))
        size, span = self._sampler.batch_size, self.division.span
        order = list(self._sampler.sampler)[: len(self) * span * size]
        bounds = [*range(0, len(order), size), len(order)]
        last = (len(self) - 1) * span
        if not self._training and size > 1 and last > 0:
            # Borrow from the step before the last, so that no machine needs a ghost batch.
            bounds[last] = max(bounds[last - 1], min(bounds[last], len(order) - len(self.division.shares)))
        return _compact(order), _compact(bounds)

    def _indices(self, hands: dict[PeerId, list[Any]]) -> list[Any]:
        return hands.get(self.division.rounds.me) or max(hands.values(), key=len)[:_LEAST_IN_TRAINING]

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


def _compact(keys: Sequence[Any]) -> Any:
    """Whole numbers as a tensor, which is small and which `torch.load(weights_only=True)` accepts."""
    try:
        return torch.tensor([key.__index__() for key in keys], dtype=torch.int32)
    except (AttributeError, RuntimeError):  # other keys, or too large
        return list(keys)


def _expand(keys: Any) -> list[Any]:
    return list(keys.tolist() if isinstance(keys, torch.Tensor) else keys)
