"""Run the DeiT and label correction scripts and the meters on two ranks. Arguments: folder, runid."""

import json
import logging
import runpy
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from steadyloop import classic as utils

here, folder, runid = Path(__file__).parent, Path(sys.argv[1]), sys.argv[2]
deit = runpy.run_path(str(here / "classic_deit.py"))
rank = utils.get_rank()
found = {"deit": deit["history"], "args": vars(deit["args"])}
found["queries"] = [utils.is_dist_avail_and_initialized(), utils.get_world_size(), rank, utils.is_main_process()]


def play(scenario):
    if "update_per_rank" in scenario:
        logger = utils.MetricLogger()
        logger.update(**scenario["update_per_rank"][rank])
        with torch.inference_mode():
            for _ in range(scenario.get("calls", 1)):
                logger.synchronize_between_processes()
        return {name: meter.global_avg for name, meter in logger.meters.items()}
    meter = utils.SmoothedValue()
    for _ in range(scenario.get("rounds", 1)):
        if scenario.get("reset"):
            meter.total, meter.count = 0.0, 0
        for value, n in scenario["updates_per_rank"][rank]:
            meter.update(value, n)
        for _ in range(scenario["calls"]):
            meter.synchronize_between_processes()
    return {name: getattr(meter, name) for name in ("count", "total", "global_avg", "value")}


found |= {name: play(scenario) for name, scenario in json.loads((folder / "scenarios.json").read_text()).items()}
del deit
dist.barrier()
dist.destroy_process_group()

logging.getLogger().handlers.clear()
sys.argv[1:] = [str(rank), "2", runid, str(folder / "train.log")]
found["mlc"] = runpy.run_path(str(here / "classic_mlc.py"))["history"]
(folder / f"{rank}.json").write_text(json.dumps(found))
dist.barrier()
dist.destroy_process_group()
