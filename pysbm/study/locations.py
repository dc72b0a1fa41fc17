"""Finding study files, the bundled ones included, and copying one to start from."""

from contextlib import ExitStack
from pathlib import Path

from pysbm.errors import StudyError, unknown_name

STUDY_FILE = "study.toml"


def bundled() -> dict[str, Path]:
    """Return the studies that come with pysbm. Each lies beside the tables that it reads."""
    datasets = Path(__file__).parents[1] / "datasets"
    return dict(sorted((path.stem, path) for path in datasets.glob("*/*.toml")))


def locate(study: str | Path) -> Path:
    """Return the file meant by a path, a folder with a ``study.toml``, or a bundled name."""
    path = Path(study).expanduser()
    if path.is_file():
        return path
    own, included = path / STUDY_FILE, bundled().get(str(study))
    if included and own.is_file():
        raise StudyError(
            f"{study} is both a bundled study and your folder. For yours, write {own}."
            " For the bundled one, work from another folder."
        )
    if found := included or (own.is_file() and own):
        return found
    raise StudyError(
        f"There is no study file {own if path.is_dir() else path}. "
        + unknown_name("bundled study", str(study), bundled())
    )


def name_of(path: Path) -> str:
    """Name a study after its file, or after its folder if the file is just ``study.toml``."""
    return path.absolute().parent.name if path.name == STUDY_FILE else path.stem


def new(name: str, folder: str | Path) -> Path:
    """Copy a bundled study and its tables into ``folder``, and return the new study file.

    Nothing is copied if any of the files is there already.
    """
    if name not in bundled():
        raise StudyError(unknown_name("bundled study", name, bundled()))
    source, folder = bundled()[name], Path(folder).expanduser()
    copies = {folder / STUDY_FILE: source}
    for path in source.parent.iterdir():
        if path.is_file() and path.suffix not in (".toml", ".py"):
            copies[folder / path.name] = path
    if taken := sorted(path.name for path in copies if path.exists(follow_symlinks=False)):
        raise StudyError(f"{folder} already holds {', '.join(taken)}. Choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as undo:  # Half a copy would stand in the way of the next attempt.
        for target, path in copies.items():
            undo.callback(target.unlink, missing_ok=True)
            try:
                target.write_bytes(path.read_bytes())
            except OSError as error:
                raise StudyError(f"Cannot write {target}: {error.strerror}.") from error
        undo.pop_all()
    return folder / STUDY_FILE
