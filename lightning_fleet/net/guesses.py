"""How often others may try a code on us. Every pairing is one guess until it succeeds."""

from __future__ import annotations

from dataclasses import dataclass

SOURCE_BURST, SOURCE_REFILL_SECONDS = 24, 10.0
TOTAL_BURST, TOTAL_REFILL_SECONDS = 100, 2.0
RESERVE = 40  # The part of the total that only addresses with no recent failure may use.


@dataclass
class _Debt:
    """Guesses that count against a limit. One is forgiven every `refill_seconds`."""

    refill_seconds: float
    _clear_at: float = 0.0

    def at(self, now: float) -> float:
        return max(0.0, self._clear_at - now) / self.refill_seconds

    def add(self, guesses: int, now: float) -> None:
        self._clear_at = max(self._clear_at, now) + guesses * self.refill_seconds


class GuessLimit:
    def __init__(self) -> None:
        self._total = _Debt(TOTAL_REFILL_SECONDS)
        self._sources: dict[str, _Debt] = {}

    def allows(self, host: str, now: float) -> bool:
        debt = self._sources[host].at(now) if host in self._sources else 0.0
        total_limit = TOTAL_BURST - RESERVE if debt else TOTAL_BURST
        return debt + 1 <= SOURCE_BURST and self._total.at(now) + 1 <= total_limit

    def charge(self, host: str, now: float) -> None:
        self._sources = {source: debt for source, debt in self._sources.items() if debt.at(now)}
        self._sources.setdefault(host, _Debt(SOURCE_REFILL_SECONDS)).add(1, now)
        self._total.add(1, now)

    def refund(self, host: str, now: float) -> None:
        """The pairing succeeded."""
        self._total.add(-1, now)
        if host in self._sources:
            self._sources[host].add(-1, now)
