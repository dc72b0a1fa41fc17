"""From the data keys of a study file to its `Data`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pysbm import datasets
from pysbm.calibration.error_settings import merged
from pysbm.datasets.wetland import FluxnetWetland
from pysbm.errors import Problems, StudyError, unknown_name
from pysbm.tables import Data, DataSpec, Stream
from pysbm.tables.problems import spelt_as
from pysbm.tables.rothc import RothCFile

_READERS = {"fluxnet_wetland": FluxnetWetland, "rothc": RothCFile}


def read_data(
    keys: dict[str, Any], path: Path, problems: Problems
) -> tuple[Data | None, tuple[str, ...]]:
    if "dataset" in keys:
        with problems.noted():
            return _named_dataset(keys, path), ()
        return None, ()
    if not keys.get("observations"):
        problems.add(f'{path.name} needs observations, as in observations = "table.csv".')
        return None, ()
    with problems.noted():
        data = DataSpec.parse(keys, path.name).load(path.absolute().parent)
        bare = keys.keys() <= {"observations", "time_unit"}
        if bare and list(data.streams) == ["response_ratio"]:
            return _in_warming_experiment(data)
        return data, ()
    return None, ()


def _named_dataset(keys: dict[str, Any], path: Path) -> Data:
    """A file that a reader of its own turns into tables. Other data keys change those."""
    given, others = keys["dataset"], {key: keys[key] for key in keys if key != "dataset"}
    name = given.get("name") if isinstance(given, Mapping) else None
    if not isinstance(name, str) or name not in _READERS:
        raise StudyError(f"[dataset] needs a name. {unknown_name('reader', str(name), _READERS)}")
    reader: Any = _READERS[name].parse(
        {key: given[key] for key in given if key != "name"}, "dataset"
    )
    folder, spec = path.absolute().parent, DataSpec.parse(others, path.name)
    data, changes = reader.load(folder), spec.arguments(folder)
    changes["units"], streams = data.units | spec.units, data.streams
    for written, stream in spec.streams.items():
        variable = spelt_as(written, streams)
        usual = streams.get(variable, Stream())
        errors = {"errors": merged(usual.errors, stream.errors)}
        streams[variable] = usual.model_copy(update=stream.model_dump(exclude_unset=True) | errors)
    changes["streams"] = streams
    return data.replace(**{key: changes[key] for key in others}) if others else data


def _in_warming_experiment(data: Data) -> tuple[Data, tuple[str, ...]]:
    """Response ratios with nothing else said belong to the experiment of the bundled study."""
    rows = data.observations.reset_index(drop=True)
    if rows["series"].nunique() > 1:
        raise StudyError(
            "Response ratios of several series need drivers and a stream of their own."
        )
    unit = data.time_unit or "hour"
    assumption = (
        "The study gives response ratios but no drivers, so the experiment is taken to be that of"
        " the bundled warming study: a soil at rest at 283.15 K and 3 K warmer from time 0, with"
        f" times in {unit}s and one unknown normal error. To describe another, start from"
        " `pysbm new warming DIR`."
    )
    notes = (assumption, *data.notes)
    return datasets.warming().replace(
        observations=rows.assign(series="warmed"), time_unit=unit
    ), notes
