"""Prints, as JSON, what TensorBoard's own readers find in a folder of event files."""

import json
import sys
from pathlib import Path

from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader


def scalars(accumulator: EventAccumulator) -> dict[str, list[tuple[int, str]]]:
    """Steps and values by tag. Values are text, as JSON has no NaN."""
    accumulator.Reload()
    tags = accumulator.Tags()["scalars"]
    return {tag: [(event.step, repr(event.value)) for event in accumulator.Scalars(tag)] for tag in tags}


def stored_steps(folder: Path) -> list[int]:
    """Every step in the files, including any that the accumulator would hide."""
    events = (event for path in sorted(folder.iterdir()) for event in LegacyEventFileLoader(str(path)).Load())
    return [event.step for event in events if event.HasField("summary")]


def main() -> None:
    folder, result = Path(sys.argv[1]), Path(sys.argv[2])
    running = EventAccumulator(str(folder), size_guidance={"scalars": 0})
    scalars(running)
    if len(sys.argv) > 3:
        # Stay open, as a dashboard does, while the folder takes on the contents of a later one.
        for path in Path(sys.argv[3]).iterdir():
            (folder / path.name).write_bytes(path.read_bytes())
    fresh = EventAccumulator(str(folder), size_guidance={"scalars": 0})
    found = {"running": scalars(running), "fresh": scalars(fresh), "stored": stored_steps(folder)}
    result.write_text(json.dumps(found))


if __name__ == "__main__":
    main()
