"""The study file of each model in the gallery. MODEL stands for its name."""

from pysbm import models

WARMING = """
title = "MODEL on thirteen years of field warming"
description = "Ratios of warmed to control respiration, pooled by Romero-Olivares et al. (2017)."
observations = "../../pysbm/datasets/warming/observations.csv"

[models.MODEL]
"""

JARS = """
title = "MODEL on a simulated incubation"
observations = "../../data/jars/respiration.csv"
drivers = "../../data/jars/temperature.csv"
time_unit = "day"
units = { respiration = "mg C/g/day", temperature = "°C" }

[models.MODEL]
variant = { temperature = "q10" }
initial = { total = 20 }
errors = { family = "lognormal" }
"""

FIELD = """
title = "MODEL on a simulated arable field"
observations = "../../data/field/soc.csv"
drivers = "../../data/field/weather.csv"
events = "../../data/field/manure.csv"
sites = { depth = 23 }

[units]
soc = "t C/ha"
temperature = "°C"
rain = "mm"
evaporation = "mm"
plant_carbon = "t C/ha"
manure = "t C/ha"
depth = "cm"

[models.MODEL]
errors = { family = "lognormal" }
"""
# The linear models can take whatever input sustains the first stock.
FROM_STOCK = """initial = { stock = "soc" }

# Until 1980 there was no manure, and the input that sustains the stock measured then.
[spinup]
path = "../../data/field/weather.csv"

[ages]
"""
AT_REST = """initial = { method = "steady", series = "control" }

[ages]
"""

PROFILES = """
title = "MODEL on six simulated profiles"
observations = "../../data/profiles/soc.csv"
drivers = "../../data/profiles/horizons.csv"
sites = "../../data/profiles/sites.csv"
units = { soc = "g C/kg", bulk_density = "kg/m3" }

[models.MODEL]
errors = { family = "lognormal" }
"""

WETLAND = """
title = "MODEL on a simulated year in a fen"
observations = "../../data/wetland/methane.csv"
drivers = "../../data/wetland/drivers.csv"

[units]
CH4_flux = "nmol CH4 m-2 s-1"
temperature = "°C"
water_table_depth = "m"
npp = "mol C m-2 s-1"

[models.MODEL]
errors = { family = "lognormal", autocorrelation = false, seasonal = false }
"""

FOREST = """
title = "MODEL on a simulated year under spruce"
observations = "../../data/forest/gases.csv"
drivers = "../../data/forest/weather.csv"

[units]
N2O = "g N m-2 day-1"
NO = "g N m-2 day-1"
temperature = "°C"
radiation = "MJ m-2 day-1"
rain = "mm"
wind = "m/s"
vapour_pressure = "kPa"

[models.MODEL]
errors = { family = "lognormal", autocorrelation = false }
"""

COSTLY = """
# Each solve takes milliseconds, and this sampler needs far fewer of them than NUTS does.
[sampling]
method = "metropolis"
# Repairing leave-one-out scores is slow too. Those that need it are flagged.
max_matches = 0
max_refits = 0
"""


def sampling_only(name: str, *sampled: str) -> str:
    """Hold a model's other parameters at their defaults."""
    lines = (
        f"{key} = {parameter.default:g}\n"
        for key, parameter in models.named(name).system.parameters.items()
        if parameter.prior and key not in sampled
    )
    return f"""
# For a shorter run, only {", ".join(sampled)} and the errors are sampled, so the intervals are
# narrower than with all parameters free. To sample one of these too, delete its line.
[models.MODEL.fixed]
{"".join(lines)}"""


STUDIES = {
    **dict.fromkeys(("con", "awb"), WARMING),
    **dict.fromkeys(("one_pool", "parallel", "series", "feedback"), JARS),
    **dict.fromkeys(
        ("rothc", "century", "icbm", "yasso07", "yasso15", "yasso20"), FIELD + FROM_STOCK
    ),
    "millennial": FIELD + AT_REST + sampling_only("millennial", "plant_factor", "V_P", "k_br"),
    **dict.fromkeys(("mimics", "mesc"), PROFILES),
    "himmeli": WETLAND + COSTLY,
    "forest": FOREST + sampling_only("forest", "k_e", "r", "s_50"),
}
