"""Writing a stream of vectors as NumPy's .npy or .npz."""

import shutil
import tempfile
import zipfile
from array import array
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from etude.files import publishing_file

FORMATS = (".npy", ".npz")


def write_arrays(path: Path, blocks: Iterable[NDArray[np.float32]], extras: Mapping[str, Any]) -> None:
    """Join the blocks along their first axis, in bounded memory.

    A .npz file gets them as `vectors`, where each starts as `offsets`, and the `extras` as they are once
    the blocks have run out.
    """
    offsets, shape = array("q", [0]), tuple[int, ...]()
    with publishing_file(path) as scratch, tempfile.TemporaryFile(dir=scratch.parent) as waiting:
        for block in blocks:  # the header comes first in the file, and needs their total length
            waiting.write(np.ascontiguousarray(block, "<f4").tobytes())
            offsets.append(offsets[-1] + len(block))
            shape = (offsets[-1], *block.shape[1:])
        if path.suffix.lower() == ".npy":
            with scratch.open("wb") as file:
                _copy_as_npy(waiting, shape, file)
            return
        with zipfile.ZipFile(scratch, "w") as archive:
            with archive.open("vectors.npy", "w", force_zip64=True) as member:
                _copy_as_npy(waiting, shape, member)
            for name, values in {"offsets": offsets, **extras}.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, np.asarray(values))


def _copy_as_npy(values: IO[bytes], shape: tuple[int, ...], file: IO[bytes]) -> None:
    np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    values.seek(0)
    shutil.copyfileobj(values, file)
