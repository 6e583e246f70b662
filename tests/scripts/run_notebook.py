"""Run a notebook's cells in a real IPython kernel. The kernel is a fork, which need not import torch again."""

import json
import os
import sys
from pathlib import Path

from ipykernel.kernelapp import IPKernelApp
from jupyter_client import BlockingKernelClient, write_connection_file

connection, _ = write_connection_file(f"kernel-{os.getpid()}.json", ip="127.0.0.1", key=os.urandom(16).hex().encode())
if (kernel := os.fork()) == 0:
    IPKernelApp.launch_instance(["-f", connection, "--HistoryManager.enabled=False"])
    os._exit(0)

client = BlockingKernelClient(connection_file=connection)
client.load_connection_file()
client.start_channels(hb=False)
try:
    client.wait_for_ready(120)
    for cell in json.loads(Path(sys.argv[1]).read_text())["cells"]:
        if (
            cell["cell_type"] == "code"
            and client.execute_interactive("".join(cell["source"]))["content"]["status"] != "ok"
        ):
            sys.exit(1)
finally:
    os.kill(kernel, 9)
    os.waitpid(kernel, 0)
