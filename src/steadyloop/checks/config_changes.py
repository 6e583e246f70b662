"""Notice a config that the script changes after its Run has recorded it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from steadyloop.checks.observers import Observer
from steadyloop.config.snapshot import differences, snapshot
from steadyloop.errors import UnstorableError

_LOOKS = 4  # at the first loops. A script may have one for each epoch.


class ConfigChanges(Observer):
    def __init__(self, config: Any, recorded: Mapping[str, Any]) -> None:
        self._config, self._recorded, self._looks = config, recorded, _LOOKS

    def before_loop(self) -> None:
        if self._looks:
            self._looks -= 1
            self.finished()

    def finished(self) -> None:
        try:
            changes = (
                [] if self._config is None else list(map(str, differences(self._recorded, snapshot(self._config))))
            )
        except UnstorableError as error:
            changes = [str(error)]
        if changes:
            self._config = None
            self.run.warn(
                "The script has changed its config since it made the Run, which records the earlier values. Make "
                "the Run after these changes, or keep what changes during training in run.state.\n"
                + "\n".join(changes[:10])
            )
