"""Writes uneven HDF5 shards shaped like BERT's pretraining data: make_shards.py FOLDER [ROWS ...]."""

import argparse
from pathlib import Path

import h5py
import numpy as np

LENGTH = 16
TOKENS = 60


def write_shard(path: Path, rows: int, random: np.random.Generator) -> None:
    """Each row counts up from a random token, so a masked token follows from its neighbours."""
    places = np.arange(LENGTH)
    mask = places < random.integers(LENGTH // 2, LENGTH + 1, (rows, 1))
    tokens = 1 + (random.integers(TOKENS, size=(rows, 1)) + places) % TOKENS
    with h5py.File(path, "w") as file:
        file.create_dataset("input_ids", data=tokens * mask, dtype="i4", compression="gzip")
        file.create_dataset("input_mask", data=mask, dtype="i1", compression="gzip")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("rows", type=int, nargs="*", default=[1000, 3, 0, 417, 64])
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    for number, rows in enumerate(arguments.rows):
        write_shard(arguments.folder / f"shard_{number:04}.hdf5", rows, random)


if __name__ == "__main__":
    main()
