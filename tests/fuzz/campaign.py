"""How long the fuzz tests search.

By default they try the same few cases each time. `FUZZ=50 pytest tests/fuzz` tries 50 times as many, and new ones.
"""

import os

from hypothesis import HealthCheck, Phase, settings

FACTOR = int(os.environ.get("FUZZ", "0"))


def cases(count):
    return settings(
        max_examples=count * (FACTOR or 1),
        derandomize=not FACTOR,
        database=None,
        deadline=None,
        phases=[Phase.explicit, Phase.generate],  # A case has at most three edits, and shrinking it takes minutes.
        suppress_health_check=[HealthCheck.too_slow],
    )
