"""Let torch iterate a DataLoader as the script would, and see enough of it to go back to a place in a pass."""

from __future__ import annotations

import copy
import pickle
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, get_worker_info

from steadyloop import randomness
from steadyloop.data.counting import AUTO, count_of
from steadyloop.data.generators import Generators
from steadyloop.data.processes import Context, disregard_stop_signals
from steadyloop.data.samples import counted

Order = Callable[[Iterable[Any]], Iterator[Any]]  # from the loader's sampler of batches to the indices of each


def is_plain(loader: Any) -> bool:
    """Whether torch's own code iterates it, with no persistent workers that were started out of our sight."""
    methods = ("__iter__", "_get_iterator")
    if not isinstance(loader, DataLoader) or any(
        getattr(type(loader), x) is not getattr(DataLoader, x) for x in methods
    ):
        return False
    return isinstance(loader._iterator, (TorchPasses, type(None)))


def is_persistent(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and loader.persistent_workers and loader.num_workers > 0


def passes_of(loader: DataLoader[Any]) -> TorchPasses:
    """Persistent workers are shared with the script's own loops, for which it takes the place of torch's iterator."""
    if not is_persistent(loader):
        return TorchPasses(loader)
    if loader._iterator is None:
        loader._iterator = TorchPasses(loader)  # type: ignore[assignment]
    assert isinstance(loader._iterator, TorchPasses)
    return loader._iterator


class TorchPasses:
    """Iterates a copy of the loader, which reads the same dataset in the same order and with the same draws.

    Its state is that of persistent workers, whose generators go on from pass to pass.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self.size = 0  # of the latest batch
        self.indices: Any = None
        self._is_persistent, self._generator = is_persistent(loader), loader.generator
        self._loader, self._init = copy.copy(loader), loader.worker_init_fn
        name = "sampler" if loader.batch_sampler is None else "batch_sampler"
        self._tasks = _Tasks(getattr(loader, name), loader.generator or torch.default_generator)
        collate = _Collate(loader.collate_fn, name == "batch_sampler", self._is_persistent)
        vars(self._loader).update({name: self._tasks, "collate_fn": collate, "_iterator": None})
        if loader.num_workers:
            self._loader.multiprocessing_context = Context(loader.multiprocessing_context)
        self._results: Any = None
        self._workers: dict[int, bytes] = {}  # each one's generators after its latest batch
        self._early: deque[Any] = deque()  # results, or errors, that were fetched only to learn those states
        self.is_watched = False  # One of the run's loops is in this pass, and can go back to its beginning.

    def begin(self, order: Order = iter) -> None:
        """Begin a pass, as `iter(loader)` does."""
        self._settle()
        self._early.clear()
        loader, tasks = self._loader, self._tasks
        loader.worker_init_fn = partial(_set_up, self._init, loader.collate_fn, dict(self._workers))
        if self._results is None and tasks.seeding is not None:  # The workers of an earlier start come back, idle.
            tasks.order, loader.generator = lambda _: iter(()), torch.Generator().set_state(tasks.seeding)
            iter(loader)
            loader.generator = self._generator
        tasks.order = order
        self._results = iter(loader)

    def _reset(self, loader: Any) -> None:
        """What a DataLoader with persistent workers calls at each `iter`."""
        self.begin()

    def __iter__(self) -> TorchPasses:
        return self

    def __len__(self) -> int:
        return len(self._tasks.sampler)

    def __next__(self) -> Any:
        if self._early:
            result = self._early.popleft()
            self._results._try_put_index()
        else:
            result = self._fetch()
        self.indices = self._tasks.drawn.popleft() if self._tasks.drawn else None
        if isinstance(result, Exception):
            raise result
        batch, size, _ = result
        self.size = len(self.indices) if size is None else size
        return batch

    def _fetch(self) -> Any:
        _, _, worker = result = next(self._results)
        if worker is not None:
            self._workers[worker[0]] = worker[1]
        return result

    def skip(self, count: int) -> None:
        """Without workers, pass over batches and read none of their samples."""
        deque(islice(self._tasks.current, count), 0)

    def end(self) -> None:
        """The pass is over, or was left."""
        self.is_watched, self._tasks.order = False, iter  # It may lead back to the loader, and keep that alive.
        if not self._is_persistent:
            self._stop_workers()

    def _settle(self) -> None:
        """Wait for what the workers were given. They read it even if the pass was left, and their generators move on.

        The script may yet go on with this pass, so the results are kept, and each is replaced as it is taken.
        """
        if self._results is None:
            return
        tasks, held = self._tasks, len(self._early)
        tasks.refused = 0
        while True:
            try:
                self._early.append(self._fetch())
            except StopIteration:
                break
            except Exception as error:
                if tasks.refused <= len(self._early) - held:  # No batch has failed, but a worker is gone.
                    tasks.refused = None
                    raise
                self._early.append(error)
        refused, tasks.refused = tasks.refused, None
        for _ in range(refused - len(self._early) + held):  # for the workers whose stream has ended
            self._results._try_put_index()

    def _stop_workers(self) -> None:
        results, self._results, self._loader._iterator = self._results, None, None
        if hasattr(results, "_shutdown_workers"):
            results._shutdown_workers()

    def state_dict(self) -> dict[str, Any]:
        if not self.is_watched:
            self._settle()
        workers = {number: pickle.loads(state) for number, state in sorted(self._workers.items())}
        return {"seeding": self._tasks.seeding, "workers": workers}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._stop_workers()
        self._early.clear()
        self._tasks.seeding = state["seeding"]
        self._workers = {number: pickle.dumps(found) for number, found in state["workers"].items()}


class _Tasks:
    """Stands in for the loader's sampler, and notes what torch takes from it."""

    def __init__(self, sampler: Any, generator: torch.Generator) -> None:
        self.sampler, self._generator = sampler, generator
        self.order: Order = iter
        self.current: Iterator[Any] = iter(())
        self.drawn: deque[Any] = deque()
        self.refused: int | None = None  # While it is a number, torch gets no task, and this counts its requests.
        self.seeding: torch.Tensor | None = None  # the generator's state, as torch drew the workers' seed from it

    def __iter__(self) -> Iterator[Any]:
        self.current = self.order(self.sampler)
        self.drawn.clear()
        if self.seeding is None:
            self.seeding = self._generator.get_state()
        return _Taking(self)


class _Taking(Iterator[Any]):
    """Unlike a generator, it can go on after it has raised StopIteration."""

    def __init__(self, tasks: _Tasks) -> None:
        self._tasks = tasks

    def __next__(self) -> Any:
        tasks = self._tasks
        if tasks.refused is not None:
            tasks.refused += 1
            raise StopIteration
        tasks.drawn.append(indices := next(tasks.current))
        return indices


class _Collate:
    """Gives each batch its size, and in a persistent worker the state of that worker's generators."""

    def __init__(self, collate: Callable[[Any], Any], is_batched: bool, is_persistent: bool) -> None:
        self.collate, self._is_batched, self._is_persistent = collate, is_batched, is_persistent
        self.generators: Generators | None = None

    def __call__(self, samples: Any) -> tuple[Any, int | None, tuple[int, bytes] | None]:
        size = len(samples) if self._is_batched and type(samples) is list else None
        batch = self.collate(samples)
        if size is not None:
            size = counted(batch, samples, self.collate, AUTO, size)
        elif not self._is_batched:
            size = count_of(batch) or 1
        if not self._is_persistent or self.generators is None or (worker := get_worker_info()) is None:
            return batch, size, None
        state = randomness.get_state()  # As arrays, since a tensor would travel through shared memory.
        stored = [x.numpy() if isinstance(x, torch.Tensor) else x for x in self.generators.stored_state()]
        return batch, size, (worker.id, pickle.dumps([state | {"torch": state["torch"].numpy()}, stored]))


def _set_up(init: Callable[[int], None] | None, collate: Any, states: dict[int, bytes], worker: int) -> None:
    disregard_stop_signals()
    if init is not None:
        init(worker)
    info: Any = get_worker_info()
    collate.generators = generators = Generators(info.dataset, collate.collate)
    if worker in states:
        state, stored = pickle.loads(states[worker])
        randomness.set_state(state | {"torch": torch.from_numpy(state["torch"])})
        generators.set_stored_state([torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in stored])
