"""The simulated files that features.py times: field trials, soil profiles and a catchment."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from profile_states import random_sites

from pysbm import mapping, models

UNITS = {"temperature": "°C", "rain": "mm", "evaporation": "mm", "clay": "%"}
UNITS |= dict.fromkeys(["plant_carbon", "manure", "soc"], "t C/ha")
TRIAL = """
observations = "soc.csv"
drivers = "weather.csv"
events = "manure.csv"
sites = "sites.csv"
units = {{ {units} }}
sampling = {{ draws = {draws}, tune = {draws}, chains = 2, attempts = 1 }}

[models.icbm]
initial = "steady"
errors = "lognormal"
vary = {{ plant_factor = "site" }}
"""
MAP = """
profiles = { path = "cores.csv", units = { soc = "g/kg" } }
map = { dem = "dem.tif", depths = [0, 30, 100], validation = false }
"""


class Size(NamedTuple):
    region: int
    trial: int
    years: int
    profiles: int
    side: int

    def __str__(self) -> str:
        return (
            f"a region of {self.region:,} sites and a trial at {self.trial:,}, each with "
            f"{self.years} years of monthly weather; {self.profiles:,} profiles; a raster of "
            f"{self.side:,} by {self.side:,} cells"
        )


SIZES = {"small": Size(3, 3, 10, 60, 64), "large": Size(2000, 100, 20, 500, 500)}


def write_all(folder: Path, size: Size, draws: int) -> None:
    rng = np.random.default_rng(size.region)
    write_fields(folder / "region", size.region, size.years, draws, rng)
    write_fields(folder / "trial", size.trial, size.years, draws, rng)
    simulated_profiles(size.profiles, rng).to_csv(folder / "profiles.csv", index=False)
    ground = mapping.simulate_catchment(folder / "catchment", size.side)
    ground.cores(100).to_csv(folder / "catchment" / "cores.csv", index=False)
    (folder / "catchment" / "study.toml").write_text(MAP)


def simulated_profiles(count: int, rng: np.random.Generator) -> pd.DataFrame:
    """Return five horizons of each profile. Carbon follows litter, warmth and clay."""
    sites, layers = random_sites(count, rng)
    table = layers[layers["layer"] % 3 == 2].merge(sites).rename(columns={"site": "profile"})
    top = 10 * table.pop("layer") - 20
    topsoil = 2 * table["npp"] ** 0.5 * (0.5 + table["clay"]) * np.exp(-0.04 * table["temp"])
    soc = (1 + topsoil * np.exp(-top / 45)) * rng.lognormal(0, 0.3, len(table))
    density = table["bulk_density"] / 1000
    return table.assign(top_cm=top, bottom_cm=top + 30, soc=soc, bulk_density=density)


def write_fields(
    folder: Path, count: int, years: int, draws: int, rng: np.random.Generator
) -> None:
    """Write a study of fields with their own weather and manure. ICBM makes the stocks."""
    names = [f"field {number}" for number in range(count)]
    months = pd.date_range("2000", periods=12 * years, freq="MS")
    weather = pd.MultiIndex.from_product([names, months], names=["site", "time"]).to_frame(False)
    season = -np.cos((weather["time"].dt.month - 1.2) * np.pi / 6)
    climate = rng.uniform(5, 14, count).repeat(len(months))
    weather["temperature"] = climate + 8 * season + rng.normal(0, 1.5, len(weather))
    weather["rain"] = rng.gamma(4, 15, len(weather))
    weather["evaporation"] = 54 + 48 * season
    weather["plant_carbon"] = (season > 0) * rng.uniform(0.2, 0.6, len(weather))
    spread = pd.MultiIndex.from_product([names, months[2::36]], names=["site", "time"])
    manure = spread.to_frame(False).assign(event="manure", amount=rng.uniform(0, 3, len(spread)))
    sites = pd.DataFrame({"site": names, "clay": rng.uniform(8, 45, count)})

    truth = {"plant_factor": rng.lognormal(0, 0.2, count), "k2": 0.008}
    tables = {"events": manure, "sites": sites, "units": UNITS.copy()}
    del tables["units"]["soc"]
    run = models.icbm.simulate(months[::24], truth, "steady", weather, **tables)
    soc = run["soc"].to_dataframe("value").reset_index().assign(variable="soc")
    soc["value"] *= 10 * rng.lognormal(0, 0.03, len(soc))  # from kg/m²

    folder.mkdir(parents=True)
    for name, table in {"weather": weather, "manure": manure, "sites": sites, "soc": soc}.items():
        table.to_csv(folder / f"{name}.csv", index=False, float_format="%.4g")
    units = ", ".join(f'{name} = "{unit}"' for name, unit in UNITS.items())
    (folder / "study.toml").write_text(TRIAL.format(units=units, draws=draws), encoding="utf-8")
