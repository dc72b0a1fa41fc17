"""An outside simulator that is a command: the files that it is given, and the one it writes."""

import hashlib
import json
import os
import re
import shlex
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from pysbm.errors import DataError, ModelError, Problems, unknown_name
from pysbm.outside import processes
from pysbm.outside.programs import TIME_LIMIT, Conditions, RunFailed
from pysbm.tables import Table
from pysbm.tables.reading import read_table

PARAMETERS, DRIVERS, RESULTS = "parameters.csv", "drivers.csv", "results.csv"
MAX_FILES, MAX_BYTES = 10_000, 2_000_000_000
_SLOT = re.compile(r"\{\{ *(\w+) *(?::([^{}]*))?\}\}")
# Templates keep every byte but their slots, whatever their encoding.
_AS_BYTES = ("utf-8", "surrogateescape")


class Command:
    """A program that runs in a new folder each time.

    Parameters
    ----------
    names
        The parameters, which ``{{name}}`` may stand for in the arguments and templates.
    home
        The folder from which relative paths are taken.

    The others are those of ``pysbm.OutsideModel``.
    """

    def __init__(
        self,
        arguments: Sequence[str],
        names: Collection[str],
        home: Path,
        *,
        files: Sequence[Path] = (),
        templates: Sequence[Path] = (),
        results: Table | None = None,
        time_limit: float = TIME_LIMIT,
    ) -> None:
        self.arguments, self.time_limit = list(arguments), time_limit
        self.results = results or Table(path=RESULTS)
        problems = Problems()
        self.files = _gathered([home / path.expanduser() for path in files])
        self.templates = {}
        for name in templates:
            if name in self.files:
                self.templates[name] = self.files.pop(name).read_bytes().decode(*_AS_BYTES)
            else:
                known = map(str, self.files)
                problems.add(
                    f"templates must be among files. {unknown_name('file', str(name), known)}"
                )
        for name in {Path(PARAMETERS), Path(DRIVERS)} & {*self.files, *self.templates}:
            problems.add(f"files holds {name}, which each run is given anew. Rename yours.")
        with problems.noted("results"):
            self._leave_out_old_results()
        with problems.noted("command"):
            self.program = self._find_program(home)
        slots = {"site": "", "series": "", **dict.fromkeys(names, 1.0)}
        for where, text in [*self.templates.items(), *(("command", a) for a in arguments[1:])]:
            with problems.noted(str(where)):
                _filled(text, slots)
        problems.raise_all()

    def __call__(self, parameters: Mapping[str, float], conditions: Conditions) -> pd.DataFrame:
        slots = {"site": conditions.site, "series": conditions.series, **parameters}
        listing = "".join(f"{name},{value!r}\n" for name, value in parameters.items())
        written = {
            Path(PARAMETERS): f"name,value\n{listing}".encode(),
            Path(DRIVERS): conditions.csv,
            **{n: _filled(text, slots).encode(*_AS_BYTES) for n, text in self.templates.items()},
        }
        with processes.working_folder() as folder:
            for name in (*self.files, *written, *self.results.path):
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
            for name, source in self.files.items():
                shutil.copy(source, folder / name)
            for name, content in written.items():
                (folder / name).write_bytes(content)
            arguments = [_filled(argument, slots) for argument in self.arguments[1:]]
            processes.execute([str(folder / self.program), *arguments], folder, self.time_limit)
            try:
                sheets = read_table(self.results.relative_to(folder), "drivers")
            except DataError as error:
                detail = str(error).replace(f"{folder}{os.sep}", "")
                raise RunFailed("left no results that can be read", detail) from None
        frames = [sheet.frame for sheet in sheets]
        if len(frames) == 1:
            return frames[0]
        return pd.concat(frames).groupby("time", as_index=False).first()

    def describe(self) -> dict[str, str]:
        settings = [self.arguments, self.time_limit, self.results.model_dump(mode="json")]
        digest = hashlib.sha256(json.dumps([*settings, [*self.templates.values()]]).encode())
        for name, path in sorted((self.files | {Path(): self._program_file}).items()):
            with path.open("rb") as file:
                digest.update(bytes(name) + hashlib.file_digest(file, "sha256").digest())
        return {"runs": f"the command {shlex.join(self.arguments)}", "digest": digest.hexdigest()}

    @property
    def _program_file(self) -> Path:
        return self.files.get(self.program, self.program)

    def _find_program(self, home: Path) -> Path:
        """Return its place among the copied files, or else an absolute path."""
        given = self.arguments[0]
        path = Path(given).expanduser()
        if path in self.files and os.access(self.files[path], os.X_OK):
            return path
        if found := shutil.which(home / path if path.name != given else given):
            return Path(found).absolute()
        raise ModelError(
            f"There is no program {given!r} that can be run. Give its path, or its name if it is on"
            " the PATH, and each of its arguments as a further item of the list."
        )

    def _leave_out_old_results(self) -> None:
        """A result of some earlier run among the files must not pass for that of this one."""
        paths = self.results.path
        if not paths or any(path.is_absolute() or ".." in path.parts for path in paths):
            raise ModelError("Give the path of a file within the command's working folder.")
        if self.results.units:
            raise ModelError("Give the units under outputs.")
        if any(path in (Path(PARAMETERS), Path(DRIVERS), *self.templates) for path in paths):
            raise ModelError("That file is one of the command's inputs.")
        self.files = {
            name: source
            for name, source in self.files.items()
            if not any(name.parent == path.parent and name.match(path.name) for path in paths)
        }


def _gathered(paths: Sequence[Path]) -> dict[Path, Path]:
    """Return each file by its place in the working folder. A folder gives its contents."""
    files: dict[Path, Path] = {}
    size = 0
    for path in map(Path.absolute, paths):
        if not path.exists():
            raise ModelError(f"files: there is no file or folder {path}.")
        inside = (
            root / name for root, _, names in path.walk(follow_symlinks=True) for name in names
        )
        for file in filter(Path.is_file, inside if path.is_dir() else [path]):
            name = file.relative_to(path if path.is_dir() else path.parent)
            if files.setdefault(name, file) != file:
                raise ModelError(f"files: both {files[name]} and {file} would be copied to {name}.")
            size += file.stat().st_size
            if len(files) > MAX_FILES or size > MAX_BYTES:
                raise ModelError(
                    f"files are copied for every run, so the limit is {MAX_FILES:,} of them and "
                    f"{MAX_BYTES:,} bytes. Let the program read large ones where they are."
                )
    return files


def _filled(text: str, values: Mapping[str, Any]) -> str:
    def fill(slot: re.Match[str]) -> str:
        name, layout = slot.groups("")
        if name not in values:
            raise ModelError(unknown_name("name in {{...}}:", name, values))
        try:
            return format(values[name], layout)
        except ValueError as error:
            raise ModelError(f"{slot[0]} needs a format such as 10.4f: {error}.") from None

    return _SLOT.sub(fill, text)
