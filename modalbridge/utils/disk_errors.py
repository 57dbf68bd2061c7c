"""Error messages for writes that fail for lack of disk space."""

import errno

_CAUSES = {
    errno.ENOSPC: "the disk is full",
    errno.EDQUOT: "your disk quota is exceeded",
    errno.EFBIG: "the file would exceed the file system's size limit or `ulimit -f`",
}


def describe_disk_error(error: BaseException) -> str | None:
    """Return a message if `error` is an ENOSPC, EDQUOT or EFBIG `OSError`, otherwise None."""
    if not (isinstance(error, OSError) and error.errno in _CAUSES):
        return None
    return (
        f"{error.filename or 'A file'} could not be written: {_CAUSES[error.errno]}. Free disk "
        "space (`modalbridge cache` lists cached stages), or point MODALBRIDGE_CACHE or --out to "
        "another disk. Then rerun the same command: completed stages are reused."
    )
