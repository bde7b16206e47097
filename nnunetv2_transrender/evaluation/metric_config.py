"""The metrics that are reported, and their parameters. Imports no numerical library, so that `--help` stays fast."""

from dataclasses import dataclass

from nnunetv2_transrender.data.protocols import ISLES22, Protocol

DEFAULT_TOLERANCE_MM = 2.0


@dataclass(frozen=True)
class MetricConfig:
    """The parameters of all metrics, stored under the key `rules` of summary.json."""

    protocol: Protocol = ISLES22
    tolerance_mm: float = DEFAULT_TOLERANCE_MM  # of surface Dice


@dataclass(frozen=True)
class Metric:
    """A metric's column name in cases.csv, its display title, its direction and its display precision."""

    name: str
    title: str
    higher_is_better: bool
    decimals: int


METRICS = {
    metric.name: metric
    for metric in (
        Metric("dice", "Dice", True, 3),
        Metric("iou", "IoU", True, 3),
        Metric("precision", "Precision", True, 3),
        Metric("recall", "Recall", True, 3),
        Metric("f2", "F2", True, 3),
        Metric("hausdorff_mm", "Hausdorff (mm)", False, 2),
        Metric("hausdorff_px", "Hausdorff (px)", False, 2),
        Metric("hd95_mm", "HD95 (mm)", False, 2),
        Metric("assd_mm", "ASSD (mm)", False, 2),
        Metric("surface_dice", "Surface Dice", True, 3),
        Metric("volume_difference_ml", "Volume difference (mL)", False, 2),
        Metric("volume_difference_voxels", "Volume difference (voxels)", False, 0),
        Metric("relative_volume_difference", "Relative volume difference", False, 3),
        Metric("lesion_count_difference", "Lesion count difference", False, 2),
        Metric("lesion_f1", "Lesion F1", True, 3),
    )
}


def get_headline_metrics(protocol: Protocol) -> list[Metric]:
    """Return the four metrics that the challenge ranks by, followed by HD95."""
    names = "dice", "lesion_f1", protocol.volume_metric, "lesion_count_difference", "hd95_mm"
    return [METRICS[name] for name in names]
