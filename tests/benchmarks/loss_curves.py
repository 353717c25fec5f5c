"""Draws the README's picture from real runs: loss_curves.py build/examples/gpt docs/loss-curves.svg"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS = 300
KILL_AFTER = 140
WIDTH, HEIGHT, LEFT, TOP, RIGHT, BOTTOM = 760, 320, 50, 20, 740, 275
LOWEST, HIGHEST = 1.5, 6.0
# Each line is thinner than the one under it, so that all show although they coincide.
STYLES = [("#b8d8f2", 9.0), ("#5fa8dd", 5.5), ("#12436d", 3.0), ("#ffb000", 1.0)]


def command(gpt: str, ranks: int, stem: Path) -> list[str]:
    flags = f"--device cpu --full-determinism --steps {STEPS} --nproc {ranks} --checkpoint-every 25"
    return [gpt, *flags.split(), "--log", f"{stem}.jsonl", "--checkpoint-dir", str(stem)]


def losses(stem: Path) -> list[float]:
    return [json.loads(line)["loss"] for line in stem.with_suffix(".jsonl").read_text().splitlines()]


def train(gpt: str, ranks: int, stem: Path) -> tuple[list[float], str]:
    """The loss of every step, and the digest of the final weights."""
    done = subprocess.run(command(gpt, ranks, stem), check=True, capture_output=True, text=True, timeout=900)
    return losses(stem), done.stdout.split("weights ")[1].split()[0]


def train_and_kill(gpt: str, ranks: int, stem: Path) -> None:
    log = stem.with_suffix(".jsonl")
    deadline = time.monotonic() + 900
    with subprocess.Popen(command(gpt, ranks, stem), stderr=subprocess.DEVNULL) as job:
        while job.poll() is None and time.monotonic() < deadline:
            if log.exists() and log.read_text().count("\n") >= KILL_AFTER:
                break
            time.sleep(0.01)
        job.kill()


def x_of(step: float) -> float:
    return LEFT + (RIGHT - LEFT) * step / STEPS


def y_of(loss: float) -> float:
    return BOTTOM - (BOTTOM - TOP) * (loss - LOWEST) / (HIGHEST - LOWEST)


def text(x: float, y: float, words: object, anchor: str = "start") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" text-anchor="{anchor}">{words}</text>'


def line(points: list[tuple[float, float]], colour: str, width: float) -> str:
    path = " ".join(f"{x:.1f},{y:.1f}" for x, y in points)
    return f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="{width}"/>'


def draw(runs: dict[str, tuple[list[float], str]], killed_at: int) -> str:
    parts = [f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>']
    for loss in range(2, 7):
        parts.append(line([(LEFT, y_of(loss)), (RIGHT, y_of(loss))], "#e5e5e5", 1))
        parts.append(text(LEFT - 10, y_of(loss) + 4, loss, "end"))
    parts += [text(x_of(step), BOTTOM + 16, step, "middle") for step in range(0, STEPS + 1, 50)]
    parts.append(text(x_of(STEPS / 2), BOTTOM + 36, "gpt --full-determinism: loss by step", "middle"))
    parts.append(line([(x_of(killed_at), y_of(3.4)), (x_of(killed_at), BOTTOM)], "#d4351c", 1))
    parts.append(text(x_of(killed_at) + 6, y_of(3.25), "SIGKILL"))
    for row, ((name, (curve, digest)), style) in enumerate(zip(runs.items(), STYLES, strict=True)):
        parts.append(line([(x_of(step), y_of(loss)) for step, loss in enumerate(curve, 1)], *style))
        y = TOP + 20 + 19 * row
        parts += [line([(270, y - 4), (300, y - 4)], *style), text(310, y, name)]
        parts.append(text(RIGHT, y, f"weights {digest}", "end"))
    look = 'font-family="sans-serif" font-size="13" fill="#222" stroke-linejoin="round"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" {look}>'
    return "\n".join([head, *parts, "</svg>\n"])


def main() -> None:
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    gpt, picture = sys.argv[1:]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        layouts = {"1 rank": 1, "2 ranks": 2, "4 ranks": 4}
        runs = {label: train(gpt, ranks, folder / str(ranks)) for label, ranks in layouts.items()}
        train_and_kill(gpt, 2, folder / "killed")
        killed_at = (folder / "killed.jsonl").read_text().count("\n")
        runs["2 ranks, killed, resumed on 3"] = train(gpt, 3, folder / "killed")
    Path(picture).write_text(draw(runs, killed_at))


if __name__ == "__main__":
    main()
