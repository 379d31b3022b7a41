"""The container: a zip of .npy arrays with a JSON header, and no pickle."""

from __future__ import annotations

import io
import json
import math
import os
import shutil
import zipfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, TypeVar

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from .._platform.standard import Shape
from .format import VERSION, Arrays, Header, check_values, checked_header

T = TypeVar("T")

HEADER = "anypca"
Target = str | os.PathLike[str] | IO[bytes]


def write(path: Target, header: Header, arrays: Arrays, more_parameters: Collection[str]) -> None:
    """Write a model, after checking that `read` would accept it. A path is atomic."""
    text = checked_text(header, arrays, more_parameters)
    entries: dict[str, Any] = {HEADER: np.array(text), **arrays}
    if isinstance(path, str | os.PathLike):
        with _replacing(Path(path).resolve()) as file:
            np.savez(file, **entries)
    else:  # A zip's offsets must count from its own start.
        np.savez(content := io.BytesIO(), **entries)
        rest = content.getbuffer()
        while rest:  # An unbuffered file may take only a part, and fails at the next write.
            if (written := path.write(rest)) == 0:
                raise OSError("The file takes no more bytes, so the model was not saved.")
            rest = rest[len(rest) if written is None else written :]


def checked_text(header: Header, arrays: Arrays, more_parameters: Collection[str]) -> str:
    """Return the header as JSON, after checking the model as a reader would."""
    shapes_and_dtypes = {name: (array.shape, array.dtype) for name, array in arrays.items()}
    try:
        text = json.dumps({"version": VERSION, **header, "arrays": list(arrays)}, default=_plain)
        checked_header(json.loads(text), shapes_and_dtypes, more_parameters)
        check_values(arrays)
    except (TypeError, ValueError) as error:
        raise ValueError(f"This PCA cannot be saved: {error}.") from error
    return text


def _plain(value: Any) -> Any:
    if not hasattr(value, "item"):
        raise TypeError(f"JSON cannot hold {value!r}")
    return value.item()


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """Write to a temporary file beside the path, and rename it once it is whole."""
    draft = path.with_name(f".{path.name[:50]}.{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def read(
    path: Target, more_parameters: Collection[str], restore: Callable[[Header, Arrays], T]
) -> T:
    """Check a file against its own version, and pass its contents to `restore`."""
    if not isinstance(path, str | os.PathLike):
        content = path.read() if hasattr(path, "read") else None
        if not isinstance(content, bytes):
            raise TypeError(
                "load takes a path or a binary file, such as io.BytesIO(data); got "
                f"{type(path).__name__}."
            )
        if not content:
            raise ValueError("The file is cut short, or at its end: call seek(0) first.")
        return _read(io.BytesIO(content), "The file", more_parameters, restore)
    with Path(path).open("rb") as file:
        return _read(file, str(path), more_parameters, restore)


def _read(
    file: BinaryIO,
    label: str,
    more_parameters: Collection[str],
    restore: Callable[[Header, Arrays], T],
) -> T:
    foreign = ValueError(f"{label} is a foreign file: not a model that PCA.save wrote.")
    if not b"PK\x03\x04".startswith(file.read(4)):
        raise foreign
    with as_corrupt(label):
        archive = _Archive(file) if zipfile.is_zipfile(file) else None
    if archive is None:
        raise ValueError(f"{label} is cut short: the file is truncated. Copy or save it again.")
    if HEADER not in archive.entries:
        raise foreign

    with as_corrupt(label):
        header = archive.header()
        version = header["version"]
    require_readable(label, version)
    with as_corrupt(label):
        names = sorted(archive.entries.keys() - {HEADER})
        shapes_and_dtypes = {name: archive.shape_and_dtype(name) for name in names}
        header = checked_header(header, shapes_and_dtypes, more_parameters)
        arrays = {name: archive.array(name) for name in names}
        check_values(arrays)
        return restore(header, arrays)


def require_readable(label: str, version: object) -> None:
    if type(version) is int and version > VERSION:
        raise ValueError(
            f"{label} has format version {version}, which is newer than this release "
            f"reads ({VERSION}). Upgrade anypca."
        )


@contextmanager
def as_corrupt(label: str) -> Iterator[None]:
    """Report any error inside the block as a corrupt file."""
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # Damage shows up as many different types.
        raise ValueError(f"{label} is corrupt ({error!r}). Copy or save it again.") from error


class _Archive:
    """A zip whose entries cannot claim more memory than the file has bytes."""

    def __init__(self, file: BinaryIO) -> None:
        self.zip = zipfile.ZipFile(file)
        infos = self.zip.infolist()
        self.entries = {info.filename.removesuffix(".npy"): info for info in infos}
        if min((info.header_offset for info in infos), default=0):
            raise ValueError("another archive follows the first")
        claimed = sum(info.compress_size for info in infos)
        if claimed > file.seek(0, os.SEEK_END):
            raise ValueError(f"the entries claim {claimed:,} bytes")

    def shape_and_dtype(self, name: str) -> tuple[Shape, np.dtype[Any]]:
        """Return what an entry declares, if it has the bytes for that."""
        info = self.entries[name]
        stored = info.compress_type == zipfile.ZIP_STORED
        if not stored or info.file_size != info.compress_size:
            raise ValueError(f"{name} is compressed")
        with self.zip.open(info) as entry:
            if npy.read_magic(entry) != (1, 0):
                raise ValueError(f"{name} is not in version 1.0 of the .npy format")
            shape, _, dtype = npy.read_array_header_1_0(entry)
            size = info.file_size - entry.tell()
        if min(shape, default=0) < 0 or math.prod(shape) * dtype.itemsize != size:
            raise ValueError(f"{name} has shape {shape} in {size:,} bytes")
        return shape, dtype

    def array(self, name: str) -> NDArray[Any]:
        """Read an entry that `shape_and_dtype` accepted. This checks its CRC."""
        with self.zip.open(self.entries[name]) as entry:
            array: NDArray[Any] = npy.read_array(entry, allow_pickle=False)
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def header(self) -> Any:
        shape, dtype = self.shape_and_dtype(HEADER)
        if shape or dtype.kind != "U":
            raise ValueError("the header is not a string")
        return json.loads(self.array(HEADER).item())
