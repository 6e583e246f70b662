"""Keep a copy of a run folder at an fsspec URL, for machines that lose their disk."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Collection
from concurrent import futures
from pathlib import Path
from typing import Any

from steadyloop.errors import SteadyloopError, UsageError
from steadyloop.folder import record
from steadyloop.folder.mirror.download import Downloader
from steadyloop.folder.mirror.index import Index, current_copy
from steadyloop.folder.mirror.remote import Remote
from steadyloop.folder.mirror.upload import PINS, HeldBackError, RotatedError, Uploader, parents_mirror
from steadyloop.folder.writing import RESTORING, move_into_place, writing_to

PATIENCE = 60.0  # seconds without progress, after which a start or an exit goes on without the mirror
FIRST_DELAY, LONGEST_DELAY = 0.5, 15.0


class Mirror:
    """A mirror of one locked run folder. `say(text, level)` is called from any thread."""

    def __init__(self, url: str | os.PathLike[str], folder: Path, say: Callable[[str, Any], None]) -> None:
        if not isinstance(url, (str, os.PathLike)) or not os.fspath(url).strip():
            raise UsageError(f"mirror must be a path or a URL such as 's3://bucket/path', but is {url!r}.")
        self._url, self._folder, self._say = os.fspath(url), folder.absolute(), say
        self._remote = Remote(self._url)
        if (path := self._remote.local_path) is not None:
            if path.resolve().is_relative_to(folder.resolve()):
                raise UsageError(f"The mirror {path} lies in the run folder {folder}. Put it on a disk that lasts.")
            if os.path.isfile(path):  # noqa: PTH113  Path.is_file raises for a mount that is down.
                raise UsageError(f"The mirror {path} is a file. Give it a folder of its own.")
        self._uploader = Uploader(self._remote, self._folder, self._warn)
        self._changed = threading.Condition()
        self._asked = self._served = 0
        self._closed = False
        self._thread: threading.Thread | None = None
        self._trouble: str | None = None  # why the mirror is not up to date
        self._told: set[str] = set()

    @property
    def label(self) -> str:
        """The URL without its credentials, or the absolute path."""
        return str(self._remote.local_path or self._remote.label)

    def holder(self) -> str | None:
        """The id of the run that the mirror holds. None also if that cannot be found out in time."""
        remote, found = Remote(self._url), []

        def work() -> None:
            with contextlib.suppress(Exception):
                found.append(Index.parse(current_copy(remote)[1], "").record.get("id"))

        thread = threading.Thread(target=work, name="steadyloop-restore", daemon=True)
        thread.start()
        thread.join(PATIENCE)
        remote.abandoned = True
        return found[0] if found else None

    def refuse_if_held_by(self, parents: Collection[str]) -> None:
        if parents and self.holder() in parents:
            raise UsageError(parents_mirror(self._remote.label))

    def restore(self) -> bool:
        """Fill a folder that has no record from the mirror, and say whether that gave it a run.

        A mirror that cannot be reached gives False. One that holds only a damaged run is an error.
        """
        staging = self._folder / RESTORING
        if (self._folder / record.NAME).exists():
            shutil.rmtree(staging, ignore_errors=True)
            return False
        if not (staging / record.NAME).exists():
            shutil.rmtree(staging, ignore_errors=True)
            try:
                index = self._download(staging)
                if index is None:
                    return False
                with writing_to(staging):
                    staging.mkdir(exist_ok=True)
                    record.write_record(staging, index.record)
            finally:
                if not (staging / record.NAME).exists():
                    shutil.rmtree(staging, ignore_errors=True)
        with writing_to(self._folder):
            move_into_place(staging)
            staging.rmdir()
        self._say(f"Restored {self._folder} from the mirror {self._remote.label}.", "info")
        return True

    def _download(self, staging: Path) -> Index | None:
        # On a thread and a connection of its own, since a call that hangs can only be left behind.
        remote = Remote(self._url)
        downloader = Downloader(remote, staging)
        result: futures.Future[Index | None] = futures.Future()

        def work() -> None:
            delay = FIRST_DELAY
            while not remote.abandoned:
                try:
                    return result.set_result(downloader.download())
                except SteadyloopError as error:
                    return result.set_exception(error)
                except Exception as error:
                    if not remote.abandoned:
                        self._warn(
                            f"Cannot read the mirror {remote.label} ({remote.explain(error)}). Retrying.", "read"
                        )
                time.sleep(delay)
                delay = min(2 * delay, LONGEST_DELAY)
            return None

        threading.Thread(target=work, name="steadyloop-restore", daemon=True).start()
        try:
            while not result.done() and (left := remote.progressed + PATIENCE - time.monotonic()) > 0:
                futures.wait([result], left)
        finally:
            done, remote.abandoned = result.done(), True
        if not done:
            self._warn(
                f"Nothing came from the mirror {remote.label} for {PATIENCE:g} s, so the run starts from the top. "
                "Whatever the mirror holds is kept."
            )
            return None
        index = result.result()
        for reason in downloader.damage:
            self._warn(reason)
        # Sizes alone cannot tell the damaged files from whole ones, so none of them is built upon.
        self._uploader.supersede = bool(downloader.damage)
        return index

    def begin(self, fresh: bool) -> None:
        """Start mirroring the live run. With `fresh`, it supersedes whatever the mirror holds, which is kept."""
        self._uploader.supersede |= fresh
        if self._thread is None and not self._closed:
            for leftover in (*self._folder.glob(PINS), self._folder / RESTORING):
                shutil.rmtree(leftover, ignore_errors=True)
            self._thread = threading.Thread(target=self._work, name="steadyloop-mirror", daemon=True)
            self._thread.start()
        self.sync()

    def sync(self) -> None:
        """Have the mirror brought up to date. Returns at once."""
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def close(self, wait: bool) -> None:
        """Stop mirroring; with `wait`, after a last upload that goes on for as long as it makes progress."""
        try:
            if wait and not self._closed and (self._folder / record.NAME).exists():
                self._flush()
        finally:
            with self._changed:
                self._closed = self._remote.abandoned = True
                self._changed.notify_all()

    def _flush(self) -> None:
        self._remote.reset_progress()
        self.begin(fresh=False)  # A run that had already finished never began, and its mirror may be behind.
        with self._changed:
            while self._served < self._asked and (left := self._remote.progressed + PATIENCE - time.monotonic()) > 0:
                self._changed.wait(left)
            trouble = self._trouble or (f"no progress for {PATIENCE:g} s" if self._served < self._asked else None)
        if trouble:
            self._warn(
                f"The mirror {self._remote.label} is not up to date ({trouble}). Keep {self._folder}: the same "
                "command tries again from there."
            )

    def _work(self) -> None:
        delay = FIRST_DELAY
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._closed or self._served < self._asked)
                if self._closed:
                    return
                asked = self._asked
            try:
                self._upload()
            except RotatedError:
                time.sleep(0.02)
            except Exception as error:
                self._trouble = self._remote.explain(error)
                self._warn(
                    f"Cannot update the mirror {self._remote.label} ({self._trouble}). Training goes on, and the "
                    "upload is retried.",
                    "write",
                )
                with self._changed:
                    self._changed.wait_for(lambda: self._closed, delay)
                delay = min(2 * delay, LONGEST_DELAY)
            else:
                delay = FIRST_DELAY
                self._remote.reset_progress()
                with self._changed:
                    self._served = asked
                    self._changed.notify_all()

    def _upload(self) -> None:
        try:
            self._uploader.upload()
        except HeldBackError as reason:
            self._trouble = "it holds another run, or one that is further along"
            self._warn(str(reason))
            return
        if self._trouble is not None and not self._closed:
            self._say(f"The mirror {self._remote.label} is up to date again.", "info")
        self._trouble = None
        self._told.discard("write")

    def _warn(self, text: str, topic: str | None = None) -> None:
        """Warn once on each topic."""
        if (topic or text) not in self._told and not self._closed:
            self._told.add(topic or text)
            self._say(text, "warning")
