"""`Trainer(strategy="macfleet")` for the `lightning` package; `legacy` has it for `pytorch_lightning`."""

from lightning.pytorch.strategies import Strategy

from lightning_fleet.lightning.strategy import FleetBehaviour

__all__ = ["FleetStrategy"]


class FleetStrategy(FleetBehaviour, Strategy):
    """Trains on every machine that runs this script with the same code. See docs/settings.md."""

    package = "lightning.pytorch"
