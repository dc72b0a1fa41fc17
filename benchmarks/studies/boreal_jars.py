"""Does oxygen limit decay in a boreal soil? Jars at two temperatures, four wetnesses and two airs.

Data of Sierra et al. (2017, doi:10.5194/bg-2016-474), from the Soil Incubation Database.

    python benchmarks/studies/boreal_jars.py PATH/TO/Sierra2017BG/timeSeries.csv
"""

import math
import sys

import pysbm
from pysbm.calibration import summarise
from pysbm.comparison import verdict
from pysbm.tables import Table

HEADERS = r"TMO_(?P<series>(?P<temperature>\d+)_(?P<water>\d+)_(?P<oxygen>\d+))"
DRIVERS = {"temperature": "°C", "water": "%", "oxygen": "%"}


def about(median: float, sigma: float = 1) -> pysbm.Prior:
    return pysbm.Prior("LogNormal", mu=math.log(median), sigma=sigma)


def two_pools(needs_oxygen: bool) -> pysbm.SoilModel:
    jar = pysbm.SoilModel("jar", time_unit="day")
    warmth, water, oxygen = (jar.driver(name, unit=unit) for name, unit in DRIVERS.items())
    pace = jar.parameter("Q10", lower=0, prior=about(2, 0.3)) ** ((warmth - 25) / 10)
    pace *= water / (water + jar.parameter("K_water", lower=0, prior=about(20)))
    if needs_oxygen:
        pace *= oxygen / (oxygen + jar.parameter("K_oxygen", lower=0, prior=about(1)))
    for name, rate in (("fast", 0.2), ("slow", 5e-4)):
        pool = jar.pool(name, unit="mg C/g")
        jar.flux(pool, None, jar.parameter(f"k_{name}", lower=0, prior=about(rate)) * pace * pool)
    return jar


def main(path: str) -> None:
    # The metadata say mg C a day. SoilR's copy of one of these jars gives this unit.
    data = pysbm.Data(
        Table(path=path, pattern=HEADERS, constants={"variable": "respiration"}),
        drivers=Table(path=path, pattern=HEADERS, select=["series", *DRIVERS]),
        units={"respiration": "µg C/g soil/day", **DRIVERS},
        time_unit="day",
    )
    start, fits = {"total": 46.9, "shares": {"fast": about(0.0025)}}, {}
    for name, needs_oxygen in (("water", False), ("water and oxygen", True)):
        model = two_pools(needs_oxygen)(data, initial=start, errors={"family": "lognormal"})
        fits[name] = pysbm.fit(model, random_seed=1)
    table = pysbm.compare(fits)
    best = fits[table.index[0]]
    print(verdict(table), table[["elpd", "r2"]], sep="\n")
    print(pysbm.diagnostics.parameter_table(best)[["parameter", "median", "q05", "q95"]])

    # Jars that nobody ran: the carbon respired in 35 days at 30 °C and 60 % of saturation.
    unseen = {
        "series": ["1 %", "5 %", "20 %"],
        "oxygen": [1, 5, 20],
        "temperature": 30,
        "water": 60,
    }
    totals = summarise(pysbm.predict(best, [0, 35], drivers=unseen, totals=True, random_seed=1))
    print(
        totals.query("uncertainty == 'parameters'")[["series", "unit", "median", "lower", "upper"]]
    )


if __name__ == "__main__":
    main(sys.argv[1])
