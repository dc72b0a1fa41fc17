"""Checksums for caches that have none, where a damaged entry would be run as machine code."""

import json
import os
import pickletools
import zlib
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from pysbm.atomic import atomic_write

LEDGER = "pysbm-ledger.json"
_PICKLES = (".nbi", ".nbc")


def mend(folder: Path, *, accept_changes: bool = False) -> None:
    """Delete the entries that are cut short or have changed, and record the others.

    Only files with a new size or date are read. Deleting a sound entry costs nothing but time.

    Parameters
    ----------
    accept_changes
        Whether entries may have been rewritten since the last call, as after compiling.
    """
    known, sound, damaged = _recorded(folder), {}, set()
    for file in os.scandir(folder):
        if not file.name.endswith((*_PICKLES, ".so", ".pyd", ".py")):
            continue
        with suppress(FileNotFoundError):  # Another process is mending too.
            status, record = file.stat(), (known or {}).get(file.name)
            stamp = [status.st_size, status.st_mtime_ns]
            if record is None or record[1:] != stamp:
                content = Path(file).read_bytes()
                checksum = zlib.crc32(content)
                is_same = record is not None and record[0] == checksum
                may_differ = known is not None and (record is None or accept_changes)
                if not (is_same or (may_differ and _is_whole(file.name, content))):
                    damaged.add(_entry_of(file.name))
                record = [checksum, *stamp]
            sound[file.name] = record
    for entry in damaged:
        # Data go before their index, so that a new index never points to old data.
        for path in sorted(filter(Path.is_file, folder.glob(f"{entry}*"))):
            path.unlink(missing_ok=True)
            sound.pop(path.name, None)
    if sound != known:
        with atomic_write(folder / LEDGER) as path:
            path.write_text(json.dumps(sound))


def _recorded(folder: Path) -> dict[str, list[int]] | None:
    """Return None for a damaged ledger: whatever befell it may have befallen any entry."""
    try:
        return dict(json.loads((folder / LEDGER).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        return None


def _entry_of(name: str) -> str:
    """What the names of an entry's files begin with. A C module has a folder to itself."""
    return name.rpartition(".py")[0] + ".py" if name.endswith(_PICKLES) else ""


def _is_whole(name: str, content: bytes) -> bool:
    """Walk through the pickles that Numba writes, without loading them. An index has two."""
    stream = BytesIO(content)
    try:
        for _ in range(name.endswith(_PICKLES) + name.endswith(".nbi")):
            list(pickletools.genops(stream))
    except (ValueError, OverflowError, MemoryError):
        return False
    return True
