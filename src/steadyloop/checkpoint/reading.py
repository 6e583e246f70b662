"""Open, verify and read a committed checkpoint. Only reading a part's value needs torch or NumPy."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from steadyloop import activity
from steadyloop.checkpoint import checksums, manifest
from steadyloop.checkpoint.manifest import JSON, TENSORS, file_stem
from steadyloop.errors import CheckpointError, DamagedCheckpointError


def damage(path: Path, reason: str) -> DamagedCheckpointError:
    return DamagedCheckpointError(f"{path} is damaged: {reason}. Restore it from a backup, or use another checkpoint.")


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    """Name the file in every error, and tell damage from trouble that leaves the file intact."""
    try:
        yield
    except (DamagedCheckpointError, FileNotFoundError, NotADirectoryError) as error:
        raise damage(path, "it is missing" if isinstance(error, OSError) else str(error)) from error
    except CheckpointError as error:
        raise CheckpointError(f"Cannot load {path}: {error}") from error
    except OSError as error:
        raise CheckpointError(
            f"Cannot read {path}: {error.strerror or error}. Check its permissions and the disk."
        ) from error


def _open(path: Path) -> BinaryIO:
    if not stat.S_ISREG(path.lstat().st_mode):  # A link leads outside the folder, and a pipe would hang.
        raise DamagedCheckpointError("it is not a regular file")
    return path.open("rb")


class Checkpoint:
    """The files of a committed checkpoint, whoever wrote it. `SavedCheckpoint` adds what they mean to a run."""

    def __init__(self, path: Path, content: Mapping[str, Any]) -> None:
        self.path = path
        self.meta: dict[str, Any] = content["meta"]
        self._files = {part: entry["files"] for part, entry in content["parts"].items()}
        self.parts: tuple[str, ...] = tuple(self._files)
        self.size = sum(map(self.size_of, self.parts))
        self._verified = False
        self._checksums: dict[str, str] = {}  # of the current kind, for the files that the manifest gives another

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, parts={self.parts})"

    @classmethod
    def open(cls, path: str | os.PathLike[str]) -> Checkpoint:
        """Read and check the manifest, and nothing else."""
        folder = Path(path)
        with _reading(folder / manifest.NAME), _open(folder / manifest.NAME) as file:
            if os.fstat(file.fileno()).st_size > manifest.MAX_BYTES:
                raise DamagedCheckpointError(f"it is larger than {manifest.MAX_BYTES} bytes")
            return cls(folder, manifest.parse(file.read(), folder))

    def size_of(self, part: str) -> int:
        return sum(file["size"] for file in self._files_of(part).values())

    def digest(self, part: str) -> str:
        """A hash of the part's content, the same in every format. Only formats 1 and 2 have to read files for it."""
        files = self._files_of(part)
        if not all(checksums.CURRENT in entry or name in self._checksums for name, entry in files.items()):
            self._verify(part)
        return manifest.combine_digests(files[x].get(checksums.CURRENT) or self._checksums[x] for x in sorted(files))

    def verify(self) -> None:
        """Raise DamagedCheckpointError unless every file has its recorded size and checksum."""
        self._verified = False
        for part in self.parts:
            self._verify(part)
        self._verified = True

    def read(self, part: str, devices: bool = False) -> Any:
        """A part's value, in memory of its own.

        Tensors are on the CPU, or with `devices` on the type of device they came from, if there is one.
        """
        from steadyloop.checkpoint import decoding

        text = self.path / (file_stem(part) + JSON)
        with ExitStack() as stack:
            own = self._open_tensors(part, stack)
            with _reading(text), _open(text) as file:
                document = manifest.parse_json(file.read())
            keys = document.get("shared") if isinstance(document, dict) and "@" in part[1:] else None
            shared = set(map(str, keys)) if isinstance(keys, list) else set()
            base = self._open_tensors(part.rpartition("@")[0], stack) if shared else own

            def fetch(key: str, shape: list[int], dtype: Any) -> Any:
                return (base if key in shared else own)(key, shape, dtype)

            with _reading(text):
                return decoding.decode(document, fetch, "devices" if devices else "cpu")

    def _open_tensors(self, part: str, stack: ExitStack) -> Callable[[str, list[int], Any], Any]:
        from steadyloop.checkpoint import tensorfile

        files, path = self._files_of(part), self.path / (file_stem(part) + TENSORS)
        if not self._verified:
            self._verify(part)
        with _reading(path):
            return tensorfile.Reader(stack.enter_context(_open(path))).fetch if path.name in files else _no_tensors

    def _files_of(self, part: str) -> Any:
        if part not in self._files:
            raise CheckpointError(f"{self.path} has no part {part!r}. Choose among {list(self.parts)}.")
        return self._files[part]

    def _verify(self, part: str) -> None:
        for name, expected in self._files[part].items():
            with _reading(self.path / name), _open(self.path / name) as file:
                size = os.fstat(file.fileno()).st_size
                if size != expected["size"]:
                    raise DamagedCheckpointError(f"it has {size} bytes, not {expected['size']}")
                check, current = checksums.Check(expected), None if checksums.CURRENT in expected else checksums.new()
                while piece := file.read(1 << 20):
                    check.update(piece)
                    if current is not None:
                        current.update(piece)
                    activity.note()
                if not check.matches:
                    raise DamagedCheckpointError("it does not match its checksum")
                if current is not None:
                    self._checksums[name] = current.hexdigest()


def _no_tensors(key: str, shape: list[int], dtype: Any) -> Any:
    raise DamagedCheckpointError(f"it refers to the tensor {key!r}, but the part has no tensor file")
