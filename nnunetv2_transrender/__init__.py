"""TransRender for nnU-Net v2. Imported at every interpreter start (see `registration`), so it imports nothing."""

TYPE_CHECKING = False
if TYPE_CHECKING:
    from nnunetv2_transrender.inference.api import UnfamiliarScanWarning, load_predictor, segment

__all__ = ["UnfamiliarScanWarning", "load_predictor", "segment"]


def __getattr__(name: str) -> object:
    """Import a public name on first access, since its module loads torch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from nnunetv2_transrender.inference import api

    return getattr(api, name)
