"""How each stroke challenge defines a lesion and its detection."""

from dataclasses import dataclass
from typing import Literal

Connectivity = Literal[6, 26]


@dataclass(frozen=True)
class Protocol:
    """A challenge's lesion-matching rules. The fields are keys of summary.json."""

    name: str
    connectivity: Connectivity
    matching_iou: float | None  # minimum IoU of a one-to-one match; with None, any overlap is a detection
    volume_metric: str = "volume_difference_ml"  # the volume error that the challenge ranks by

    @property
    def description(self) -> str:
        """The name, connectivity and matching rule as a phrase for reports."""
        iou = self.matching_iou
        matching = "by any overlap" if iou is None else f"one to one at an IoU of {iou} or more"
        return f"{self.name}: lesions are {self.connectivity}-connected and matched {matching}"


ISLES22 = Protocol("isles22", connectivity=26, matching_iou=None)
ATLAS22 = Protocol("atlas22", connectivity=6, matching_iou=None, volume_metric="volume_difference_voxels")
ISLES24 = Protocol("isles24", connectivity=26, matching_iou=0.2)
ISLES26 = Protocol("isles26", connectivity=26, matching_iou=0.25)

PROTOCOLS = {protocol.name: protocol for protocol in (ISLES22, ATLAS22, ISLES24, ISLES26)}
