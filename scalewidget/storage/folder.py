"""The files of a run folder: its manifest, the names of its streams, and who may write them.

The manifest names no file and never changes, so ranks need not agree on anything to share a
folder. A stream is created exclusively and has one writer for life, which is safe on any file
system. Locks only keep a second job from adding its own streams to a run under way.
"""

from __future__ import annotations

import errno
import json
import os
import re
import secrets
import sys
from pathlib import Path
from typing import NamedTuple

FORMAT, VERSION = "scalewidget-run", 1
MANIFEST = "scalewidget.json"
MAX_RANKS = 100_000

_MANIFEST_BYTES = 65_536
_STREAM = re.compile(r"rank-(0|[1-9][0-9]{0,4})\.part-(0|[1-9][0-9]{0,8})\.arrows")
_LOCK = re.compile(r"\.rank-(0|[1-9][0-9]{0,4})\.lock")


class StreamName(NamedTuple):
    rank: int
    #: Counts the jobs that have written this rank.
    part: int

    def __str__(self) -> str:
        return f"rank-{self.rank}.part-{self.part}.arrows"


def as_path(path: object, argument: str = "path") -> Path:
    """Absolute, so that a later change of directory can't move it."""
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"{argument} must be a path, not {path!r:.60}.")
    text = os.fsdecode(path)
    if not text:
        raise ValueError(f"{argument} is empty. Give a path, such as 'runs/first'.")
    if "://" in text:
        raise ValueError(f"{argument} must be on a local or mounted disk, not at {text!r:.200}.")
    return Path(os.path.abspath(os.path.expanduser(text)))


def is_run(folder: Path) -> bool:
    return os.path.lexists(folder / MANIFEST)


def check(folder: Path) -> None:
    """Raises unless the folder holds a run that this version can read."""
    if not folder.exists():
        raise FileNotFoundError(f"There is no run at {folder}: no such folder.")
    if not folder.is_dir():
        fix = (
            f"Pass its folder, {folder.parent}." if is_run(folder.parent) else "A run is a folder."
        )
        raise ValueError(f"{folder} is a file, not a run. {fix}")
    if not is_run(folder):
        inner = sorted(path.parent.name for path in folder.glob(f"*/{MANIFEST}"))
        fix = (
            f"It holds runs: {', '.join(inner[:8])}." if inner else "log_dir= and save() make runs."
        )
        raise ValueError(f"{folder} is not a scalewidget run: it has no {MANIFEST}. {fix}")
    path = member(folder, MANIFEST)
    with path.open("rb") as file:
        text = file.read(_MANIFEST_BYTES + 1)
    if len(text) > _MANIFEST_BYTES:
        raise ValueError(f"{path} is too large for a manifest, which is under 64 KiB.")
    try:
        manifest = json.loads(text)
    except (ValueError, RecursionError):
        raise ValueError(f"{path} is damaged: it is not JSON. Copy the run again.") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise ValueError(f'{path} is not a run\'s manifest: it lacks "format": "{FORMAT}".')
    version = manifest.get("version")
    if type(version) is not int or version < 1:
        raise ValueError(f"{path} is damaged: its version is {version!r:.40}, not a whole number.")
    if version > VERSION:
        raise ValueError(
            f"{folder} has format version {version}, newer than this scalewidget reads "
            f"({VERSION}). Upgrade scalewidget."
        )


def create(folder: Path) -> None:
    """Makes the folder a run, if it isn't one. Any number of processes may do so at once."""
    folder.mkdir(parents=True, exist_ok=True)
    if is_run(folder):
        check(folder)
        return
    draft = draft_of(folder / MANIFEST)
    try:
        with draft.open("x") as file:
            print(json.dumps({"format": FORMAT, "version": VERSION}), file=file, flush=True)
            sync(file.fileno())
        draft.replace(folder / MANIFEST)
    finally:
        draft.unlink(missing_ok=True)


def draft_of(path: Path) -> Path:
    """A name to write under until the file is whole."""
    return path.with_name(f".{path.name}.{secrets.token_hex(6)}.tmp")


def sync(descriptor: int) -> None:
    """On a network file system, other hosts see nothing until this is done."""
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


def member(folder: Path, name: str) -> Path:
    """A file of the run. A link that leads out of the folder, or a pipe or device, is refused."""
    path = folder / name
    if path.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(folder.resolve()):
        raise ValueError(f"{path} is a link that leads outside the run. Copy the file in.")
    if os.path.lexists(path) and not path.is_file():
        raise ValueError(f"{path} is not an ordinary file, so it can't be part of a run.")
    return path


def streams(folder: Path) -> list[StreamName]:
    """By rank, and each rank's oldest first."""
    found = filter(None, map(_STREAM.fullmatch, os.listdir(folder)))
    return sorted(StreamName(int(match[1]), int(match[2])) for match in found)


def check_distinct(folder: Path, names: list[StreamName]) -> None:
    """Links could make one small file count as thousands of streams."""
    stats = (member(folder, str(name)).stat() for name in names)
    files = [(stat.st_dev, stat.st_ino) for stat in stats if stat.st_ino and stat.st_size > 4096]
    if len(set(files)) < len(files):
        raise ValueError(f"Two streams of {folder} are links to one file. Remove the extra link.")


def next_part(folder: Path, rank: int | None = None) -> int:
    return 1 + max((s.part for s in streams(folder) if rank in (None, s.rank)), default=-1)


def claimed_ranks(folder: Path) -> set[int]:
    """The ranks that have, or once had, a writer."""
    return {int(match[1]) for match in map(_LOCK.fullmatch, os.listdir(folder)) if match}


class Busy(RuntimeError):
    """Another writer holds the claim."""


class Claim:
    """The right to write one rank. The system takes it back when the process dies."""

    def __init__(self, folder: Path, rank: int) -> None:
        path = member(folder, f".rank-{rank}.lock")
        self._file = open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "rb", 0)  # noqa: SIM115
        stat = os.fstat(self._file.fileno())
        self._key = path.resolve(), stat.st_ino  # a folder that was made again is another folder
        if _claims.setdefault(self._key, self) is not self:
            self.release()
            raise Busy(
                f"Another tracker in this process is writing to {folder}. Call its detach() "
                "first, or choose another folder."
            )
        if not _try_lock(self._file.fileno()):
            self.release()
            raise Busy(
                f"Another job is writing rank {rank} of {folder}. Give each job its own folder. "
                "Ranks of one job share a folder if they attach after init_process_group()."
            )

    def release(self) -> None:
        self._file.close()
        if _claims.get(self._key) is self:
            del _claims[self._key]


_claims: dict[tuple[Path, int], Claim] = {}


def _leave_claims_to_the_parent() -> None:
    """A forked data loader would share the locks, and keep them if the job were killed."""
    for claim in list(_claims.values()):
        claim.release()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_claims_to_the_parent)


def _try_lock(descriptor: int) -> bool:
    """Not `lockf`, whose lock goes when the process closes the file anywhere, as a copy does."""
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # any other error means that the file system has no locks
        return error.errno not in (errno.EACCES, errno.EAGAIN)
    return True
