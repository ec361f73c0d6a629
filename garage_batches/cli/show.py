"""The command that draws one episode: as film strips, or as a video."""

import contextlib
from argparse import Namespace
from fractions import Fraction
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from garage_batches.cli.destination import destination_of
from garage_batches.cli.episode import Episode
from garage_batches.cli.inputs import open_reader
from garage_batches.cli.sheet import GAP, LEFT, LINE, RIGHT, Box, Sheet, paste
from garage_batches.cli.terminal import WrongCall, complain, describe, one_line, shortened
from garage_batches.core.arrays import Rows
from garage_batches.core.errors import StorageError, require
from garage_batches.core.images import is_image
from garage_batches.datasets.reading import Reader
from garage_batches.files.containers.images import encode_image
from garage_batches.files.containers.video_encoder import Encoder
from garage_batches.files.errors import as_storage_error
from garage_batches.files.paths import locate
from garage_batches.files.staging import staging
from garage_batches.files.writing import write_file
from garage_batches.tables.errors import check_interrupt

_MAX_CAMERAS, _MAX_PANELS = 12, 8
_DEFAULT_FPS = 20
# A video's frames are read so many at a time.
_BLOCK = 16


def show(arguments: Namespace) -> int:
    """Draw one episode: its cameras above its actions and rewards."""
    out, number = destination_of(arguments.out, arguments), arguments.episode
    kind = Path(arguments.out).suffix.lower()
    if kind not in (".png", ".mp4"):
        raise WrongCall(f"--out needs a name that ends in .png or .mp4, not {arguments.out}.")
    require("matplotlib", "plot")
    if kind == ".mp4":
        require("av", "video")
    with open_reader(arguments) as reader, staging(out, folder=False) as staged:
        episode = _find(reader, number)
        _limit(episode)
        sheet = Sheet(f"{shortened(locate(reader.path).name, 40)}, episode {number}", episode)
        with as_storage_error(reader.path):
            if kind == ".png":
                _strips(sheet, episode, staged)
            else:
                _video(sheet, episode, staged, _rate(reader.metadata.get("fps")))
    for finding in reader.findings:
        if finding.kind == "upside-down":  # they are drawn as a policy would see them
            complain("note", finding.message)
    print(f"{one_line(arguments.out)}: drew episode {number} ({episode.facts})")
    return 0


def _find(reader: Reader, number: int) -> Episode:
    if number >= reader.episodes:
        has = f"{reader.episodes:,}, counted from 0" if reader.episodes else "none"
        raise WrongCall(f"There is no episode {number:,}: {reader.path} has {has}.")
    for table, origins, _ in reader.pieces(is_image, mapped=True, episode=number):
        if (runs := origins[:, 0] == number).any():
            with as_storage_error(reader.path):
                return Episode(table.select(runs), origins[runs, 2])
    reasons = (describe(f, 0) for f in reader.findings if number in f.places[:, 0])
    raise StorageError(
        f"{reader.path}: Episode {number:,} has no steps to draw. {' '.join(reasons)}"
    )


def _limit(episode: Episode) -> None:
    """Leave out what a page has no room for: the last cameras, and the first curves."""
    left_out = [camera.name for camera in episode.cameras[_MAX_CAMERAS:]]
    left_out += [curves.name for curves in episode.curves[:-_MAX_PANELS]]
    if left_out:
        complain("warning", f"There is no room for {shortened(', '.join(left_out), 200)}.")
    del episode.cameras[_MAX_CAMERAS:], episode.curves[:-_MAX_PANELS]


def _rate(fps: object) -> Fraction:
    if isinstance(fps, (int, float)) and 0.01 <= fps <= 1000:
        return Fraction(fps).limit_denominator(1001)
    return Fraction(_DEFAULT_FPS)


def _evenly(episode: Episode, most: int) -> Rows:
    """Positions from the first observation to the last that is real."""
    last = len(episode.steps) - (not episode.has_final)
    return np.unique(np.linspace(0, last, most).round().astype(np.int64))


def _fitted(size: tuple[int, ...], width: int, height: int) -> tuple[int, int]:
    """The width and height of a frame that is scaled to fit these."""
    scale = min(height / size[0], width / size[1])
    return max(round(size[1] * scale), 3), max(round(size[0] * scale), 3)


def _strips(sheet: Sheet, episode: Episode, path: Path) -> None:
    """Each frame stands above its own step on the curves."""
    wide = any(camera.size[1] > 1.2 * camera.size[0] for camera in episode.cameras)
    most = 6 if wide else 8
    positions = _evenly(episode, most if len(episode.steps) > 1.5 * most else 2 * most)
    steps = np.append(episode.steps, episode.steps[-1] + 1)[positions].tolist()
    pitch = (RIGHT - LEFT) // len(steps)
    slots: list[tuple[Box, NDArray[np.uint8]]] = []
    centres = [LEFT + pitch * i + pitch // 2 for i in range(len(steps))]
    for camera in episode.cameras:
        sheet.write(LEFT, shortened(camera.name, 100), size=10)
        width, height = _fitted(camera.size, pitch - GAP, 220)
        boxes = [Box(x - width // 2, sheet.y + LINE - 3, width, height) for x in centres]
        slots += zip(boxes, camera.frames(positions), strict=True)
        sheet.y += height + LINE + 2
    margin, marks = 0.5, []
    if episode.cameras:
        for x, step in zip(centres, steps, strict=True):
            sheet.write(x, f"{step:,}" if step <= episode.steps[-1] else "final", ha="center")
        sheet.y += LINE - 6
        margin, marks = max((steps[-1] - steps[0]) / max(len(steps) - 1, 1) / 2, 0.5), steps
    last = steps[-1] if marks else episode.steps[-1]
    page = sheet.render((steps[0] - margin, last + margin), marks, 150)
    for box, frame in slots:
        paste(page, box, frame)
    write_file(path, [encode_image(page, "plot")])


def _video(sheet: Sheet, episode: Episode, path: Path, rate: Fraction) -> None:
    """One frame for each step, with a line that moves along the curves."""
    cameras, slots = episode.cameras, []
    across = min(len(cameras), 3 if len(cameras) in (5, 6) else 4)
    for start in range(0, len(cameras), across or 1):
        pitch, tallest = (RIGHT - LEFT) // across, 0
        for i, camera in enumerate(cameras[start : start + across]):
            camera.frames(_evenly(episode, 8))  # so that brightness is judged by the whole episode
            width, height = _fitted(camera.size, pitch - GAP, 480)
            x = LEFT + pitch * i + (pitch - width) // 2
            sheet.write(x, shortened(camera.name, pitch // 9), size=10)
            slots.append(Box(x, sheet.y + LINE - 3, width, height))
            tallest = max(tallest, height)
        sheet.y += tallest + LINE + 2
    low, high = episode.steps[0] - 0.5, episode.steps[-1] + 0.5
    page = sheet.render((low, high), [], 100 if cameras else 150)
    encoder = Encoder(path, (page.shape[0], page.shape[1]), rate)
    with contextlib.closing(encoder):
        for start in range(0, len(episode.steps), _BLOCK):
            check_interrupt()
            positions = np.arange(start, min(start + _BLOCK, len(episode.steps)))
            pages = np.repeat(page[None], len(positions), 0)
            for camera, box in zip(cameras, slots, strict=True):
                for drawn, frame in zip(pages, camera.frames(positions), strict=True):
                    paste(drawn, box, frame)
            for drawn, step in zip(pages, episode.steps[positions], strict=True):
                x = LEFT + round((RIGHT - LEFT) * (step - low) / (high - low))
                for panel in sheet.panels:
                    drawn[panel.y : panel.y + panel.height, x - 1 : x + 1] = 34
            encoder.add(pages)
