"""Recordings in .npz and .npy files. `np.load` would read an entire .npz array into memory."""

import io
import math
import struct
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from lzma import LZMAError
from pathlib import Path
from shutil import copyfileobj, disk_usage
from tempfile import TemporaryFile, gettempdir
from tokenize import TokenError
from typing import IO, Any, Literal
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo
from zlib import error as ZlibError

import numpy as np
from numpy.lib import format as npy

import modalbridge as mb

IN_MEMORY_BYTES = 2**22
# NumPy also rejects a longer header, but only after reading the length that the file declares.
_MAX_HEADER_BYTES = 2**14
_ERRORS = (BadZipFile, ZlibError, LZMAError, TokenError)
_MAX_COMPRESSION_RATIO = {ZIP_STORED: 1, ZIP_DEFLATED: 1032}
# A zip member's local header, which ends with the lengths of the two fields before its data.
_LOCAL_HEADER = struct.Struct("<26xHH")


@dataclass(frozen=True)
class _Header:
    shape: tuple[int, ...]
    order: Literal["C", "F"]
    dtype: np.dtype[Any]
    length: int

    def map_rows(self, file: Path | IO[bytes], start: int = 0) -> mb.RowReader:
        """Memory-map the .npy content at byte offset `start` of `file`, and return its reader."""
        rows = np.memmap(file, self.dtype, "r", start + self.length, self.shape, self.order)
        return np.asarray(rows).__getitem__


def open_npz_recording(path: Path) -> mb.Recording:
    """List the arrays of the .npz file `path`."""
    with mb.wrap_read_errors(path, errors=_ERRORS), ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
    streams = {name: partial(_describe_member, path, x, name) for name, x in members.items()}
    return mb.Recording(str(path), streams, [path])


def open_npy_recording(directory: Path, files: Mapping[str, Path]) -> mb.Recording:
    """List the .npy `files` of `directory`, by name."""
    streams = {name: partial(_describe_file, path, name) for name, path in files.items()}
    return mb.Recording(str(directory), streams)


def _describe_member(path: Path, member: ZipInfo, name: str) -> mb.Stream:
    def open_reader(scratch_dir: Path | None) -> mb.RowReader:
        with mb.wrap_read_errors(path, name, _ERRORS):
            return _open_member(path, member, header, scratch_dir)

    with (
        mb.wrap_read_errors(path, name, _ERRORS),
        ZipFile(path) as zipped,
        zipped.open(member) as x,
    ):
        header = _read_header(x, _get_member_size(member, path), path, name)
    return mb.Stream(header.shape, header.dtype, open_reader)


def _describe_file(path: Path, name: str) -> mb.Stream:
    with mb.wrap_read_errors(path, name, _ERRORS), path.open("rb") as file:
        header = _read_header(file, path.stat().st_size, path, name)
    return mb.Stream(header.shape, header.dtype, lambda _: header.map_rows(path), [path])


def _get_member_size(member: ZipInfo, archive: Path) -> int:
    """Return the declared size of `member`, capped at what its compressed bytes can expand to."""
    compressed = min(member.compress_size, archive.stat().st_size)
    ratio = _MAX_COMPRESSION_RATIO.get(member.compress_type, member.file_size)
    return min(member.file_size, compressed * ratio)


def _read_header(file: IO[bytes], size: int, path: Path, name: str) -> _Header:
    stream = io.BytesIO(file.read(_MAX_HEADER_BYTES))
    is_version_1 = npy.read_magic(stream) == (1, 0)
    read = npy.read_array_header_1_0 if is_version_1 else npy.read_array_header_2_0
    shape, fortran, dtype = read(stream)
    location = f"{path}: the array {name!r}"
    if dtype.hasobject:
        raise mb.InputError(
            f"{location} contains pickled Python objects, which are never loaded. Save it as a "
            "numeric array of fixed shape, or as text with .astype(str)."
        )
    if (missing := stream.tell() + math.prod(shape) * dtype.itemsize - size) > 0:
        raise mb.InputError(f"{location} is truncated by {missing:,} bytes. Copy or save it again.")
    return _Header(shape, "F" if fortran else "C", dtype, stream.tell())


def _open_member(
    path: Path, member: ZipInfo, header: _Header, scratch_dir: Path | None
) -> mb.RowReader:
    """Return a row reader. Each branch reads `member` to its end, so zipfile checks its CRC."""
    with ZipFile(path) as archive, archive.open(member) as stream:
        if member.file_size <= IN_MEMORY_BYTES:
            content, offset = stream.read(), header.length
            rows = np.ndarray(header.shape, header.dtype, content, offset, order=header.order)
            return rows.__getitem__
        if member.compress_type != ZIP_STORED:
            if member.file_size > disk_usage(directory := scratch_dir or gettempdir()).free:
                raise mb.InputError(
                    f"{path}: the array {member.filename.removesuffix('.npy')!r} extracts to "
                    f"{member.file_size / 1e9:,.1f} GB, more than the free space in {directory}. "
                    "Free disk space, or split it into several files."
                )
            with TemporaryFile(dir=directory) as extracted:
                copyfileobj(stream, extracted)
                extracted.flush()
                return header.map_rows(extracted)
        while stream.read(IN_MEMORY_BYTES):
            pass
    with path.open("rb") as file:
        file.seek(member.header_offset)
        lengths = _LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))
        return header.map_rows(path, file.tell() + sum(lengths))
