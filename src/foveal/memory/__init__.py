"""Methods for contexts, experts and examples that outgrow memory. docs/methods.md lists them."""

from foveal.memory.forecast import Forecast, prefetch, train_forecast

__all__ = ["Forecast", "prefetch", "train_forecast"]
