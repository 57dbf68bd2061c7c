"""The status of a modality at one env step: "used", or the reason that it is masked."""

# Exported models report an index into this tuple, so append new statuses at the end.
REASONS = (
    *("used", "absent", "not finite", "stale", "repeated", "out of range"),
    *("bad timestamp", "blank", "saturated", "noise", "stuck", "inconsistent"),
)
USED, ABSENT, NOT_FINITE, STALE, REPEATED, OUT_OF_RANGE = range(6)
BAD_TIMESTAMP, BLANK, SATURATED, NOISE, STUCK, INCONSISTENT = range(6, len(REASONS))
