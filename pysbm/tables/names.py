"""Matching the drivers that a model reads to the columns that the tables have."""

from collections.abc import Collection, Mapping

from pysbm.errors import DataError
from pysbm.tables.forcing import Need
from pysbm.tables.problems import listed, resembles, spelt_as
from pysbm.tables.records import base_name
from pysbm.tables.units import SITE_PROPERTIES


def columns_for(name: str, needs: Mapping[str, Need], given: Collection[str]) -> list[str]:
    """Return the column of a driver, or one per layer; none if it takes its default.

    A column that looks meant for the driver never gives way to the default.
    """
    need = needs[name]
    others = {other for other in needs if other != name}
    free = [c for c in given if c == name or not (c in others or base_name(c) in others)]
    spellings = [column for column in free if spelt_as(column, [name]) == name]
    layers = [c for c in free if c != base_name(c) and spelt_as(base_name(c), [name]) == name]
    if need.layers and layers:
        expected = [f"{base_name(layers[0])}_{layer + 1}" for layer in range(need.layers)]
        if set(layers) != set(expected) or spellings:
            raise DataError(
                f"{name} needs one value for each of {need.layers} layers ({name}_1 to "
                f"{name}_{need.layers}) or one for all, but the tables give "
                f"{listed([*spellings, *layers])}."
            )
        return expected
    if len(spellings) > 1:
        raise DataError(f"The driver {name!r} is given as {listed(spellings)}. Keep one spelling.")
    if spellings:
        return spellings
    alike = [c for c in free if c in layers or (c not in SITE_PROPERTIES and resembles(c, name))]
    if alike:
        raise DataError(
            f"The model reads the driver {name!r}, but the tables have {listed(alike)}. "
            f"Rename that, or give {name} as well."
        )
    if need.default is None:
        raise DataError(
            f"The model needs the driver {name!r}{f' ({need.unit})' * bool(need.unit)}. Give it "
            "in the drivers or the sites table"
            + (f", which have {listed(given, 20)}." if given else ".")
        )
    return []
