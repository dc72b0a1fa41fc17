"""What the study file of a map can say."""

# ruff: noqa: RUF012  (pydantic copies mutable defaults)

from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, StrictInt

from pysbm.errors import Problems
from pysbm.mapping.methods import Method
from pysbm.mapping.rasters import RasterLike
from pysbm.study.spec import Count, Number, Time
from pysbm.tables.options import Options
from pysbm.tables.spec import Tables
from pysbm.tables.table import Several

MAX_METHODS = 200

type Positive = Annotated[Number, Field(gt=0)]


class TerrainSpec(Options):
    """``[map.terrain]``: options of ``Covariates``, whose defaults hold."""

    attributes: Several[str] | None = None
    radii: Several[StrictInt] | None = None
    method: str | None = None
    channel_area_m2: Positive | None = None
    fill: bool | None = None


class ValidationSpec(Options):
    """``[map.validation]``: options of ``cross_validate``."""

    schemes: Several[str] = ["random", "blocks"]
    folds: Count = 10
    block_m: Positive | None = None
    buffer_m: Number = 0.0


class ProcessSpec(Options):
    """``[map.process]``: a saved fit, and the arguments of ``predict_process``."""

    fit: Path
    drivers: dict[str, Any]
    output: str | None = None
    time: Time | None = None
    weather: Tables | None = None
    events: Tables | None = None
    series: str | None = None
    depths: list[Number] | None = None
    draws: Count | None = None


class MapSpec(Options):
    """``[map]``. A list in a table under ``compare`` stands for each of its values."""

    dem: RasterLike | None = None
    rasters: dict[str, RasterLike] = {}
    boundary: Path | None = None
    terrain: TerrainSpec = Field(default_factory=TerrainSpec)
    crs: str | None = None
    depths: list[Number] = [0, 30]
    extrapolate: bool = False
    method: Method = Field(default_factory=Method)
    compare: Several[dict[str, Any]] = []
    validation: Annotated[
        ValidationSpec | None, BeforeValidator(lambda given: None if given is False else given)
    ] = Field(default_factory=ValidationSpec)
    process: ProcessSpec | None = None
    cell_m: Positive | None = None
    probability: Annotated[Number, Field(gt=0, lt=1)] = 0.9
    formats: Annotated[Several[Literal["geotiff", "netcdf"]], Field(min_length=1)] | None = None
    tile: Annotated[StrictInt, Field(ge=8)] = 256
    seed: Annotated[StrictInt, Field(ge=0, lt=2**32)] = 1

    def model_post_init(self, context: Any) -> None:
        shared = {"process", "boundary", "cell_m", "probability", "formats", "tile", "seed"}
        if self.dem is None and (self.process is None or self.model_fields_set - shared):
            raise ValueError('Give the elevation model, as in dem = "dem.tif".')
        if self.compare and self.validation is None:
            raise ValueError("Methods are compared by validation, so it cannot be false.")

    def methods(self, problems: Problems) -> list[Method]:
        """Return the method of the map, and then those to compare it with."""
        found = [self.method]
        for number, table in enumerate(self.compare, start=1):
            choices = [given if isinstance(given, list) else [given] for given in table.values()]
            for values in product(*choices):
                if len(found) > MAX_METHODS:
                    problems.add(f"map.compare: the limit is {MAX_METHODS} methods.")
                    return found
                with problems.noted():
                    settings = dict(zip(table, values, strict=True))
                    found.append(Method.parse(settings, f"map.compare.{number}"))
                if problems:
                    break
        return found


class MapFile(Options):
    """A study file, besides the keys of ``pysbm.profiles.ProfileSpec``."""

    name: Annotated[str, Field(pattern=r"^\w([\w.+ -]{0,78}[\w+-])?$")] | None = None
    title: str = ""
    description: str = ""
    map: MapSpec
