"""Let Optuna prune a Lightning training. Importing this module imports Lightning."""

from __future__ import annotations

import importlib.util
import inspect
from typing import TYPE_CHECKING, Any

from steadyloop.distributed import ranks
from steadyloop.errors import UsageError, import_extra


class _EndOfInit:
    """Keeps one package's `super().__init__()` from reaching the other's `__init__`, which needs arguments."""

    def __init__(self) -> None:
        pass


def _early_stopping_of_each_package() -> type:
    """Each package's `Trainer` recognises only its own `EarlyStopping`, and a script may use either package."""
    packages = {"lightning": "lightning.pytorch", "pytorch_lightning": "pytorch_lightning"}
    modules = [module for package, module in packages.items() if importlib.util.find_spec(package)]
    first, *others = (import_extra(module, "lightning").callbacks.EarlyStopping for module in modules or ["lightning"])
    return type("_EarlyStopping", (first, _EndOfInit, *others), {"__module__": __name__})


def _last_hook(kind: type) -> str:
    """The last hook of an epoch in which this release's `EarlyStopping` checks. Every name is logged by then."""
    own = [base for base in kind.__mro__ if base.__name__ == "EarlyStopping"]
    for hook in ("on_train_epoch_end", "on_validation_end", "on_epoch_end"):
        if any(hook in vars(base) for base in own):
            return hook
    raise UsageError("This Lightning's EarlyStopping has no hook that is known here. Install Lightning 2.")


def _on_any_rank(trainer: Any, decision: bool) -> bool:
    reduce = getattr(getattr(trainer, "strategy", None), "reduce_boolean_decision", None)
    if reduce is not None and "all" in inspect.signature(reduce).parameters:
        return bool(reduce(decision, all=False))
    return any(ranks.gather(decision)) if getattr(trainer, "world_size", 1) > 1 else decision


if TYPE_CHECKING:
    from lightning.pytorch.callbacks import EarlyStopping as _EarlyStopping
else:
    _EarlyStopping = _early_stopping_of_each_package()
_HOOK = _last_hook(_EarlyStopping)


class PyTorchLightningPruningCallback(_EarlyStopping):
    """An `EarlyStopping` that also reports `monitor` to an Optuna trial once an epoch, and raises `TrialPruned`.

    It works with the `Trainer` of `lightning` and of `pytorch_lightning`. On 0.7.1 it only prunes, as the original
    did. `kwargs` go to `EarlyStopping`. The sanity check is not reported, nor is an epoch that logged no new value.
    The modern equivalent is `sl.sweep` over `Run`s that watch a name with `minimize=` or `maximize=`.
    """

    def __init__(self, trial: Any, monitor: str, **kwargs: Any) -> None:
        import_extra("optuna", "lightning")
        super().__init__(monitor, **kwargs)
        self._trial = trial
        self._reported: tuple[int, object] = (-1, None)

    def _check_and_report(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        """Report the epoch's value, and raise `TrialPruned` on every rank if Optuna prunes the trial."""
        if _HOOK != "on_epoch_end":  # There the original took the check's place, whose default patience is 0.
            getattr(super(), _HOOK)(trainer, *args, **kwargs)
        if getattr(trainer, "running_sanity_check", False):
            return
        epoch, score, prune = trainer.current_epoch, trainer.callback_metrics.get(self.monitor), False
        # An epoch without validation still shows the last one's tensor.
        is_old = epoch == self._reported[0] or (score is self._reported[1] and not isinstance(score, float))
        if score is not None and not is_old:
            self._reported = epoch, score
            self._trial.report(float(score), step=epoch)
            prune = bool(self._trial.should_prune())
        # A rank that stopped alone would leave the others waiting for its gradients.
        if _on_any_rank(trainer, prune):
            raise import_extra("optuna", "lightning").TrialPruned(f"Trial was pruned at epoch {epoch}.")

    # Only this one, since a Trainer refuses a callback that has a hook of an older release.
    vars()[_HOOK] = _check_and_report
