"""A results folder that knows which of its files pysbm wrote, and from what."""

import errno
import hashlib
import json
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self
from uuid import uuid4

import pandas as pd
from filelock import FileLock, Timeout

from pysbm.atomic import atomic_write
from pysbm.errors import StudyError
from pysbm.tables.writing import write_csv

EARLIER = "earlier"
REPORT = "report.html"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

type Log = Callable[[str], None]


@dataclass(frozen=True)
class Folder:
    """Each file has a record of its own under ``.pysbm``."""

    path: Path
    _backup_name: str = field(
        default_factory=lambda: f"{time.strftime('%Y-%m-%d-%H%M')}-{uuid4().hex[:6]}"
    )

    @classmethod
    @contextmanager
    def locked(cls, path: Path, names: Collection[str], log: Log = print) -> Iterator[Self]:
        """Hold a folder in which to write ``names``, unless that would overwrite another's file.

        What `clear` takes away is deleted only if the block ends without error.
        """
        folder = cls(path)
        if path.exists() and not path.is_dir():
            raise StudyError(f"{path} is a file. Choose a folder for the results with --out.")
        folder._refuse_foreign(names)
        folder._private.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder._private / "lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise StudyError(
                f"Another run is writing to {path}. Wait for it, or choose another folder"
                " with --out."
            ) from None
        try:
            shutil.rmtree(folder._private / "unfinished", ignore_errors=True)
            yield folder
        except BaseException:
            if folder._backup.exists():
                log(f"The last run's results are kept in {folder._backup}.")
            raise
        else:
            shutil.rmtree(folder._backup, ignore_errors=True)
            with suppress(OSError):  # It holds something.
                (path / EARLIER).rmdir()
        finally:
            lock.release()

    def holds(self, name: str, inputs: str) -> bool:
        """Whether a file is as it was written, and was made from these inputs."""
        return self._record(name).get("inputs") == inputs and self._is_intact(name)

    def written(self) -> list[str]:
        """Return the names of the files that pysbm wrote here."""
        records = self._private / "records"
        names = (path.relative_to(records).with_suffix("") for path in records.rglob("*.json"))
        return sorted(name.as_posix() for name in names if (self.path / name).is_file())

    def clear(self, keep: Collection[str] = (), log: Log | None = None) -> list[Path]:
        """Take an earlier run's files out of sight, and return those that stay in ``earlier``.

        Fits stay there, as do files edited since, which are the user's. The rest wait there only
        until this run has replaced them.
        """
        moved = []
        for name in (name for name in self.written() if name not in keep):
            path, target = self.path / name, self._backup / name
            if path.suffix == ".nc" or not self._is_intact(name):
                # Named for its content, so that it replaces nothing but its own copy.
                target = (self.path / EARLIER / name).with_stem(f"{path.stem}-{_digest(path)[:12]}")
                moved.append(target)
            target.parent.mkdir(parents=True, exist_ok=True)
            path.replace(target)
            self._record_path(name).unlink()
        if moved and log:
            log(f"Moved {len(moved)} outdated or edited file(s) to {self.path / EARLIER}.")
        return moved

    @contextmanager
    def writing(self, name: str, inputs: str = "") -> Iterator[Path]:
        """Yield a temporary path, which becomes the file ``name`` once it is whole."""
        temporary = self._private / "unfinished" / uuid4().hex
        temporary.parent.mkdir(exist_ok=True)
        try:
            yield temporary
            self._refuse_foreign([name])
            # The record comes first: a file without one would pass for the user's.
            with atomic_write(self._record_path(name)) as record:
                record.write_text(json.dumps({"inputs": inputs, "sha256": _digest(temporary)}))
            (self.path / name).parent.mkdir(parents=True, exist_ok=True)
            temporary.replace(self.path / name)
        except OSError as error:
            if error.errno not in _NO_ROOM:
                raise
            raise StudyError(
                f"Cannot write {self.path / name}: {error.strerror}. Finished files are kept:"
                " make room, and run the same command again."
            ) from error
        finally:
            temporary.unlink(missing_ok=True)

    @property
    def _backup(self) -> Path:
        return self.path / EARLIER / self._backup_name

    @property
    def _private(self) -> Path:
        return self.path / ".pysbm"

    def _record_path(self, name: str) -> Path:
        return self._private / "records" / f"{name}.json"

    def _record(self, name: str) -> dict[str, str]:
        try:
            return dict(json.loads(self._record_path(name).read_bytes()))
        except (FileNotFoundError, ValueError, TypeError):
            return {}

    def _is_intact(self, name: str) -> bool:
        path = self.path / name
        return path.is_file() and self._record(name).get("sha256") == _digest(path)

    def _refuse_foreign(self, names: Collection[str]) -> None:
        foreign = [
            name
            for name in names
            if (self.path / name).exists(follow_symlinks=False)
            and not ((self.path / name).is_file() and self._record_path(name).exists())
        ]
        if foreign:
            raise StudyError(
                f"{self.path} holds {', '.join(foreign)}, which no pysbm run wrote there."
                " Move what you want to keep, or choose another folder with --out."
            )


def refuse_results(folder: Folder) -> None:
    """Keep a lesser report from replacing that of a study's fits."""
    if any(name.endswith(".nc") for name in folder.written()):
        raise StudyError(
            f"{folder.path} holds a study's results. Choose another folder with --out."
        )


def write_results(folder: Folder, tables: Mapping[str, pd.DataFrame], page: str) -> None:
    """Write the report last, so that it is there only if everything else is."""
    for name, table in tables.items():
        with folder.writing(f"{name}.csv") as path:
            write_csv(table, path)
    with folder.writing(REPORT) as path:
        path.write_text(page, encoding="utf-8")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
