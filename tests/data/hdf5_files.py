"""Writes the HDF5 files of hdf5_test.cpp into the folder that it is given."""

import sys
from pathlib import Path
from typing import Any

import h5py
import numpy as np

ROOT = Path(sys.argv[1])


def write(name: str, arrays: dict[str, Any], **storage: Any) -> Path:
    path = ROOT / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, **storage)
    return path


def rows(first: int, count: int, dtype: str = "i4") -> dict[str, Any]:
    """Row i holds i as its id, and i to i + 3 as its tokens."""
    ids = np.arange(first, first + count)
    return {
        "id": ids,
        "input_ids": (ids[:, None] + np.arange(4)).astype(dtype),
        "odd": ids % 2 == 1,
    }


write("uneven/0.h5", rows(0, 1000), compression="gzip", shuffle=True, fletcher32=True)
write("uneven/1.HDF5", rows(1000, 3, "u2"))
write("uneven/2.h5", {key: np.array([]) for key in rows(0, 0)})
write("uneven/3 é.hdf5", rows(1003, 417, ">i2"), chunks=True)
(ROOT / "uneven/4.h5").symlink_to(write("elsewhere/blob", rows(1420, 64)))
write("uneven/5.h5", {})
(ROOT / "uneven/6.h5").touch()
(ROOT / "uneven/._0.h5").write_text("stray")

write(
    "kinds.h5",
    {
        "a/half": np.ones((2, 2, 3), "f2"),
        "a/byte": np.full(2, 200, "u1"),
        "text": ["x", "y"],
    },
)
write("shapes/0.h5", {"x": np.zeros((2, 4))})
write("shapes/1.h5", {"x": np.zeros((2, 5))})
write("lengths.h5", {"x": np.zeros(2), "y": np.zeros(3)})
write("lzf.h5", rows(0, 100), compression="lzf")
whole = write("cut.h5", rows(0, 100))
whole.write_bytes(whole.read_bytes()[:-100])

damaged = write("damaged.h5", {"x": np.arange(1000)}, compression="gzip", chunks=(1000,))
with h5py.File(damaged) as opened:
    offset = opened["x"].id.get_chunk_info(0).byte_offset
with damaged.open("r+b") as raw:
    raw.seek(offset + 20)
    raw.write(bytes(20))

for folder in ("virtual", "virtual_gone"):
    source = write(f"{folder}/source.data", {"x": np.arange(5, 9)})
    layout = h5py.VirtualLayout((4,), "i8")
    layout[:] = h5py.VirtualSource("source.data", "x", (4,))
    with h5py.File(ROOT / folder / "all.h5", "w") as opened:
        opened.create_virtual_dataset("x", layout)
source.unlink()

for folder, integer in (("mixed", 3), ("rounded", 123456789)):
    write(f"{folder}/0.h5", {"x": np.array([0, integer, 0, 0])})
    write(f"{folder}/1.h5", {"x": np.array([0.5], "f4")})
write("huge.h5", {"x": np.array([2**63], "u8")})

for name, cat in (("labels/0.h5", 200), ("labels/1.h5", 7)):
    write(name, {"x": [cat, 1]}, dtype=h5py.enum_dtype({"cat": cat, "dog": 1}, basetype="u1"))

with h5py.File(ROOT / "images.h5", "w") as opened:
    images = opened.create_dataset("x", (512, 224, 224, 3), "f4", chunks=(1, 224, 224, 3))
    images[7] = 7
