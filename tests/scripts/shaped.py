"""Takes a folder, and as JSON the stages of a script for `support.shapes` and the options of its Run."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))
from support.shapes import execute

execute(sys.argv[1], json.loads(sys.argv[2]), None, **json.loads(sys.argv[3]))
