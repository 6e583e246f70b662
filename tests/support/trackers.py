"""Stand in for a run that feeds trackers, and read back what the real clients stored."""

import json
import struct
import time

from steadyloop.folder.history import START, History
from steadyloop.folder.record import FORMAT, write_record
from steadyloop.trackers.dispatch import Dispatcher

OFF_THE_NETWORK = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    # The system monitor would look for a cloud provider's metadata service.
    "WANDB_X_DISABLE_STATS": "true",
    "WANDB_X_DISABLE_META": "true",
    "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}


class Start:
    """One start of a run, which keeps the first `rows` rows of the history and is then at `step`."""

    def __init__(self, folder, trackers, step=0, rows=0, config=None, run_id="a1b2c3d4e5"):
        folder.mkdir(exist_ok=True)
        record = {"format": FORMAT, "id": run_id, "status": "running", "config": config or {}, "seed": 0}
        record["starts"] = [{"host": "here"}]
        write_record(folder, record)
        self.said = []
        self.history = History(folder, {"bytes": 0, "rows": rows, "tail": 1} if rows else START)
        self.dispatcher = Dispatcher(
            trackers, lambda text, level: level == "warning" and self.said.append(text), folder
        )
        self.dispatcher.start(record, step, rows)

    def log(self, rows):
        self.history.append(rows)
        self.dispatcher.push(rows)
        return self

    def close(self, status="finished", wait=True):
        self.dispatcher.close(status, wait)
        self.history.close()
        return self


def rows(first, last, **values):
    return [{"step": step, "time": time.time(), "loss": float(step), **values} for step in range(first, last + 1)]


def events(directory):
    from tensorboard.backend.event_processing.event_accumulator import STORE_EVERYTHING_SIZE_GUIDANCE, EventAccumulator

    return EventAccumulator(str(directory), STORE_EVERYTHING_SIZE_GUIDANCE).Reload()


def scalars(directory, name):
    return [(event.step, event.value) for event in events(directory).Scalars(name)]


def wandb_records(path):
    """The client has no public reader for its offline files, which are LevelDB logs of its protobuf records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pending, block = path.read_bytes(), 7, b"", 32768
    assert data.startswith(b":W&B")
    while at + 7 <= len(data):
        if block - at % block < 7:
            at += block - at % block
            continue
        _, length, kind = struct.unpack_from("<IHB", data, at)
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # a whole record, or the last piece of one
            yield Record.FromString(pending)
            pending = b""


def wandb_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
