"""Conversion of logged timestamps to integer nanoseconds."""

from pathlib import Path

import numpy as np

from .arrays import Index, LoggedArray

NANOSECONDS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
UNKNOWN = np.iinfo(np.int64).min  # As NumPy stores NaT.


def read_times(array: LoggedArray, unit: str | None, scratch_dir: Path | None) -> Index:
    """Read `array` as int64 nanoseconds, with `UNKNOWN` for NaN, infinity and NaT.

    `unit` is `data.time_unit`. It is required for integers, and defaults to seconds for floats.
    """
    values = array.read_all(scratch_dir).ravel()
    if values.dtype.kind in "mM":
        return values.astype(f"{values.dtype.kind}8[ns]").view(np.int64)
    if unit is None and values.dtype.kind != "f":
        raise array.make_error(
            'has integer timestamps with no unit. Set data.time_unit, such as "ns".'
        )
    scale, known = NANOSECONDS[unit or "s"], np.isfinite(values)
    values = np.where(known, values, 0)
    if float(np.abs(values).max(initial=0)) * scale >= 2**62:
        raise array.make_error(f"is too large for timestamps in {unit or 's'}. Set data.time_unit.")
    # Scale the integer part separately: float64 cannot represent nanoseconds since 1970 exactly.
    integers = values.astype(np.int64)
    fractions = np.rint((values.astype(np.float64) - integers) * scale).astype(np.int64)
    return np.where(known, integers * scale + fractions, UNKNOWN)
