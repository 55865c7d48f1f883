"""What a GPU's power says about it while its utilization reads 100%.

A GPU that waits in a collective reads 100% too. Large cards then draw little more than when idle.
Small ones draw about as much as under a light load, so their power cannot tell.
"""

import functools
import re
from typing import NamedTuple, Optional

from raytop.model import Gpu

WAITING_SHARE = 0.3  # of its power limit; a large card at 100% that draws less is waiting
WORKING_SHARE = 0.7  # of its power limit; any card that draws this much is at work
WORKING_WATTS = 300.0  # a card of unknown model and limit that draws this much is at work


class Card(NamedTuple):
    pattern: str  # in the name that the driver gives
    limit_watts: float  # as shipped: a site's lower cap does not change the draw of a wait
    is_large: bool  # whether a low power shows a wait


# The first row that matches counts.
CARDS = (
    Card(r"\bGB[23]00", 1200, True),
    Card(r"\bB300", 1100, True),
    Card(r"\bB200", 1000, True),
    Card(r"\bH[18]00.PCIe", 350, True),
    Card(r"\bH100.NVL", 400, True),
    Card(r"\bH200.NVL", 600, True),
    Card(r"\b(H100|H200|H800|GH200)", 700, True),
    Card(r"\bA[18]00.*PCIe", 300, True),
    Card(r"\bA[18]00\b", 400, True),
    Card(r"\bV100", 300, True),
    Card(r"\bMI300X", 750, True),
    Card(r"\bL40S", 350, False),
    Card(r"\b(A40|L40|A6000|RTX 6000 Ada)\b", 300, False),
    Card(r"\bA10G\b", 300, False),
    Card(r"\bA10\b", 150, False),
    Card(r"\bRTX 4090", 450, False),
    Card(r"\bRTX 3090", 350, False),
    Card(r"\bL4\b", 72, False),
    Card(r"\bT4\b", 70, False),
)


def waits(gpu: Gpu) -> Optional[bool]:
    """Whether a GPU that reads 100% only waits. None where its power cannot tell."""
    card, watts = _card(gpu.name or ""), gpu.power_watts
    if not watts:
        return None
    if card and card.is_large:
        return watts < WAITING_SHARE * card.limit_watts
    limit_watts = gpu.power_limit_watts or (card.limit_watts if card else None)
    working_watts = WORKING_SHARE * limit_watts if limit_watts else WORKING_WATTS
    return False if watts >= working_watts else None


@functools.lru_cache(64)
def _card(name: str) -> Optional[Card]:
    return next((card for card in CARDS if re.search(card.pattern, name, re.I)), None)
