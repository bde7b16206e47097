"""Number formatting for tables, figures and pages."""

import math

UNDEFINED = "n/a"


def format_number(value: float | None, decimals: int, sign: str = "") -> str:
    """Format `value` in fixed-point notation, or None as "n/a". `sign="+"` also signs positive numbers."""
    return UNDEFINED if value is None else f"{value:{sign}.{decimals}f}"


def format_volume(ml: float, voxel_ml: float) -> str:
    """Format `ml` with up to three significant digits, omitting those after the first that are finer than a voxel."""
    if not ml:
        return "0"
    first_decimal = -math.floor(math.log10(float(f"{ml:.3g}")))  # the decimal position of the first significant digit
    max_decimals = math.floor(-math.log10(voxel_ml) + 1e-6)
    return format_number(ml, max(0, first_decimal, min(first_decimal + 2, max_decimals)))


def format_range(low: float | None, high: float | None, decimals: int, sign: str = "") -> str:
    """Format an interval as "low to high", or as "n/a" if `low` is None."""
    return UNDEFINED if low is None else " to ".join(format_number(bound, decimals, sign) for bound in (low, high))


def format_p_value(p: float | None) -> str:
    """Format `p` with three decimals, or as "<0.001"."""
    return "<0.001" if p is not None and p < 0.001 else format_number(p, 3)


def format_count(count: int, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`, such as "1 case" or "1,200 cases"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
