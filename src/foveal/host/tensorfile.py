"""Versioned safetensors files with checksums, written atomically. docs/caches.md has the format."""

import json
import math
import os
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash
from safetensors import SafetensorError, TensorSpec, serialize_file

from foveal import system
from foveal.errors import FovealError
from foveal.formats import Format
from foveal.host.dtypes import Array, bytes_of, dtype_name, itemsize, numpy_dtype
from foveal.host.memory import check_available
from foveal.host.rowfiles import RowFile, StoredRows, read_at

# A writer that is killed leaves a private file with this prefix. safetensors names its own so.
DRAFT_PREFIX = ".tmp"

_LARGEST_HEADER = 100_000_000  # As safetensors has it.
_WRITER_BYTES = 4 << 20  # safetensors takes a buffer of 1 MB, and malloc may round that up.
_MAX_BUFFERS = 1024  # IOV_MAX, on Linux and macOS.
_MAX_READ_BYTES = 1 << 30  # macOS refuses to read 2 GB at once.
_DTYPE_NAMES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 32, 64)},
}


class DamagedFileError(FovealError):
    def __init__(self, path: Path, detail: str) -> None:
        super().__init__(f"{path} is damaged: {detail}")


def checksum(array: Array) -> str:
    """A digest of an array's type, shape and bytes."""
    digest = start_checksum(dtype_name(array), array.shape)
    digest.update(bytes_of(np.ascontiguousarray(array)))
    return digest.hexdigest()


def start_checksum(dtype: str, shape: Sequence[int]) -> xxhash.xxh3_128:
    """A digest that gives an array's `checksum` once it has been updated with its bytes."""
    return xxhash.xxh3_128(f"{dtype} {list(shape)}".encode())


def write(
    path: Path,
    form: Format,
    fields: Mapping[str, Any],
    tensors: Mapping[str, Array],
    *,
    durable: bool,
) -> None:
    """Replaces `path` whole or not at all, with a file that only its owner can read.

    Unless `durable`, a power cut may leave it damaged, which the checksums then show.
    """
    if path.exists() and not path.is_file():
        raise FovealError(f"cannot write {path}: it is not a regular file")
    arrays = {name: np.asarray(array, order="C") for name, array in tensors.items()}
    manifest = json.dumps({**fields, "checksums": {k: checksum(x) for k, x in arrays.items()}})
    metadata = {
        "format": form.name,
        "version": str(form.version),
        "manifest": manifest,
        "checksum": xxhash.xxh3_128_hexdigest(manifest.encode()),
    }
    # Rust aborts the process when an allocation fails.
    check_available(_WRITER_BYTES + 32 * len(manifest))
    specs = {
        name: TensorSpec(
            dtype=dtype_name(x), shape=x.shape, data_ptr=x.ctypes.data, data_len=x.nbytes
        )
        for name, x in arrays.items()
    }
    try:
        if durable:
            _write_durably(path, specs, metadata)
        else:
            serialize_file(specs, path, metadata)  # It writes a private draft, and renames it.
    except (OSError, SafetensorError) as error:
        raise FovealError(f"cannot write {path}: {_cause(error)}") from error


def _write_durably(path: Path, specs: dict[str, TensorSpec], metadata: dict[str, str]) -> None:
    """safetensors never syncs, so its finished file is a draft of ours until we have."""
    descriptor, name = tempfile.mkstemp(prefix=DRAFT_PREFIX, dir=path.parent)
    draft = Path(name)
    try:
        os.close(descriptor)
        serialize_file(specs, draft, metadata)
        system.sync_file(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Entry(NamedTuple):
    """What a file's header says of one tensor. Only reading the tensor verifies it."""

    dtype: str
    shape: tuple[int, ...]
    offset: int  # From the start of the file.
    checksum: str


class TensorFile(Mapping[str, Array]):
    """An open file's `fields`, and its tensors, each read and verified when it is asked for.

    Any number of threads may read it. It is never mapped, since a mapped file that shrinks kills
    the process.
    """

    def __init__(self, path: Path, form: Format, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor
        self._header, self._data_start = _read_header(path, descriptor)
        self.fields = _read_manifest(path, form, self._header.pop("__metadata__", None) or {})
        self._checksums: dict[str, str] = self.fields.pop("checksums")
        if self._header.keys() != self._checksums.keys():
            raise DamagedFileError(path, "its tensors are not those of its manifest")

    def entry(self, name: str) -> Entry:
        listed = self._header[name]
        try:
            dtype, shape = _DTYPE_NAMES[listed["dtype"]], tuple(listed["shape"])
        except KeyError:  # Which would say that there is no such tensor.
            raise DamagedFileError(self.path, f"the tensor {name} has no type or shape") from None
        start, stop = listed["data_offsets"]
        if stop - start != math.prod(shape) * itemsize(dtype):
            raise DamagedFileError(self.path, f"the tensor {name} does not fit its place")
        return Entry(dtype, shape, self._data_start + start, self._checksums[name])

    def __getitem__(self, name: str) -> Array:
        entry = self.entry(name)
        array = np.empty(entry.shape, numpy_dtype(entry.dtype))
        data, step = bytes_of(array), _MAX_READ_BYTES
        self.read_into(name, [data[at : at + step] for at in range(0, len(data), step)])
        return array

    def read_into(self, name: str, buffers: Sequence[memoryview]) -> None:
        """Fills flat byte buffers, in order, with the whole of a tensor, and verifies them."""
        entry = self.entry(name)
        digest, offset = start_checksum(entry.dtype, entry.shape), entry.offset
        per_call = min(_MAX_READ_BYTES // max([1, *map(len, buffers)]), _MAX_BUFFERS) or 1
        for first in range(0, len(buffers), per_call):
            batch = buffers[first : first + per_call]
            size = sum(map(len, batch))
            if read_at(self._descriptor, batch, offset) < size:
                raise DamagedFileError(self.path, "it is cut short")
            offset += size
            for buffer in batch:
                digest.update(buffer)
        if digest.hexdigest() != entry.checksum:
            raise DamagedFileError(self.path, f"the tensor {name} fails its checksum")

    def locate(self, name: str) -> StoredRows | None:
        """Keys or values to be read in place, also after closing. None if descriptors are short."""
        file = self._kept_open
        return None if file is None else StoredRows(file, *self.entry(name))

    @cached_property
    def _kept_open(self) -> RowFile | None:
        file = RowFile(os.dup(self._descriptor), str(self.path))
        return file if file.may_stay_open else None

    def __contains__(self, name: object) -> bool:
        return name in self._checksums

    def __iter__(self) -> Iterator[str]:
        return iter(self._checksums)

    def __len__(self) -> int:
        return len(self._checksums)


@contextmanager
def read(path: Path, form: Format) -> Iterator[TensorFile]:
    """Opens a file. If the block fails to make sense of the contents, that counts as damage."""
    try:
        if not stat.S_ISREG(path.stat().st_mode):
            raise FovealError(f"cannot read {path}: it is not a regular file")
        with path.open("rb", buffering=0) as opened:
            file = TensorFile(path, form, opened.fileno())
            try:
                yield file
            finally:
                file._descriptor = -1  # The number will soon stand for another file.
    except FovealError:
        raise
    except OSError as error:
        if system.is_out_of_memory(error):
            raise MemoryError(f"cannot read {path}") from error
        raise FovealError(f"cannot read {path}: {_cause(error)}") from error
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise DamagedFileError(path, f"its contents do not fit together ({error!r})") from error


def _read_header(path: Path, descriptor: int) -> tuple[dict[str, Any], int]:
    """Returns the safetensors header, and the offset of the data that follows it."""
    file_size = os.fstat(descriptor).st_size
    size = int.from_bytes(_read_bytes(descriptor, 8, 0), "little")
    try:
        if size > min(file_size - 8, _LARGEST_HEADER):
            raise ValueError("its header is longer than it can be")
        header = json.loads(_read_bytes(descriptor, size, 8).decode())
        spans = sorted(x["data_offsets"] for name, x in header.items() if name != "__metadata__")
        starts, stops = [start for start, _ in spans], [stop for _, stop in spans]
        if [0, *stops] != [*starts, file_size - 8 - size]:
            raise ValueError("its tensors do not fill it")
    except (LookupError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise DamagedFileError(path, f"it is cut short, or not safetensors ({error})") from error
    return header, 8 + size


def _read_bytes(descriptor: int, size: int, offset: int) -> bytearray:
    data = bytearray(size)
    return data[: read_at(descriptor, [memoryview(data)], offset)]


def _read_manifest(path: Path, form: Format, metadata: dict[str, str]) -> dict[str, Any]:
    if metadata.get("format") != form.name:
        raise FovealError(f"{path} is not a {form.name} file, or its header is damaged")
    version, manifest = metadata.get("version", ""), metadata.get("manifest", "")
    if version not in map(str, (form.version, *form.earlier)):
        if not (version.isdecimal() and len(version) < 9 and int(version) > form.version):
            raise DamagedFileError(path, "it has no valid format version")
        raise FovealError(
            f"{path} has format version {version}, but this release reads up to version "
            f"{form.version}; upgrade Foveal"
        )
    if xxhash.xxh3_128_hexdigest(manifest.encode()) != metadata.get("checksum"):
        raise DamagedFileError(path, "its manifest fails its checksum")
    fields: dict[str, Any] = json.loads(manifest)
    return fields


def _cause(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error)
