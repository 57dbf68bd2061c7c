"""The values that drivers and loggers conventionally write for a missing measurement."""

from typing import Any

import numpy as np

_CODES = np.array(
    [
        *(1 - 10**digits for digits in range(2, 10)),
        *(10**digits - 1 for digits in range(4, 10)),
        *(-99.9, -99.99, -999.9, -999.25, -999.99, -9999.9, -9999.99, 999.9, 9999.9),
        *(-(2**15), 1 - 2**15, 2**15 - 1, 2**16 - 1, -(2**31), 1 - 2**31, 2**31 - 1, 2**32 - 1),
        *(-(2.0**63), 2.0**63, 2.0**64, -1e20, 1e20, -1e30, 1e30),
    ]
)
# Closed intervals [2, count]: each code with and without float32 rounding, from the NetCDF fill
# value to the float32 maximum, and the float64 maximum.
_LIMITS = np.array([[9e36, 1e308], [3.5e38, np.finfo(np.float64).max]])
SENTINEL_INTERVALS = np.sort(
    np.hstack([[_CODES, _CODES], [_CODES.astype(np.float32)] * 2, _LIMITS, -_LIMITS]), axis=0
)


def is_sentinel_code(values: Any, intervals: Any = SENTINEL_INTERVALS) -> Any:
    """Return a mask of the `values` that are conventional no-data codes, such as -9999 or 65535.

    `values` is a NumPy array, or a tensor if `intervals` is `SENTINEL_INTERVALS` as a tensor.
    """
    return ((values[..., None] >= intervals[0]) & (values[..., None] <= intervals[1])).any(-1)
