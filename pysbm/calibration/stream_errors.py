"""The error models of all streams together: their names, and what they share."""

from functools import partial
from typing import Any

import numpy as np

from pysbm.calibration.dependence import Arma
from pysbm.calibration.error_models import ErrorModel
from pysbm.calibration.error_settings import settings_by_stream
from pysbm.calibration.noise import Values
from pysbm.calibration.priors import is_number
from pysbm.calibration.simulation import Measured
from pysbm.errors import Problems
from pysbm.system.quantities import Parameter
from pysbm.tables import Clock, Data
from pysbm.tables.problems import listed


def read_errors(
    measured: Measured,
    data: Data,
    errors: Any,
    clock: Clock,
    taken: frozenset[str],
    fixed: Values,
    problems: Problems,
) -> tuple[dict[str, ErrorModel], dict[str, Parameter]]:
    """Return each scored variable's error model, and the parameters of them all."""
    models: dict[str, ErrorModel] = {}
    sources = {name: name for name in data.streams} | {m.name: m.source for m, _ in measured}
    with problems.noted("errors"):
        chosen = settings_by_stream(errors, sources)
        for measurement, rows in measured:
            variable, source = measurement.name, measurement.source
            name_of = partial(_error_name, variable, len(measured) > 1, taken)
            with problems.noted(f"The errors of {variable!r}"):
                settings = data.streams[source].errors, chosen[variable]
                models[variable] = ErrorModel(rows, *settings, name_of, source, clock, fixed)
    parameters = {name: p for model in models.values() for name, p in model.parameters.items()}
    stated: dict[str, Parameter] = {}
    for model in models.values():
        for name in model.stated:
            if stated.setdefault(name, model.parameters[name]) != model.parameters[name]:
                problems.add(f"The streams that share {name} give it different priors.")
    if clash := sorted(taken & parameters.keys()):
        problems.add(f"The errors need the name {listed(clash)}, which is taken.")
    return models, parameters | stated


def _error_name(variable: str, several: bool, taken: frozenset[str], name: str) -> str:
    return f"{name}_{variable}" if several or name in taken else name


def check_coefficients(
    model: ErrorModel, priors: Values, fixed: Values, problems: Problems
) -> None:
    """Check any ARMA coefficients that are given."""
    names, arma = model.coefficients, model.chains
    if not (isinstance(arma, Arma) and arma.given):
        return
    values = [fixed[name] for name in names if is_number(fixed.get(name))]
    if len(values) < len(names) or {*priors, *model.stated} & {*names}:
        problems.add(f"Fix all of {listed(names)}, or none. They take no priors.")
    elif np.isfinite(values).all():
        roots = np.abs(np.roots([1.0, *np.negative(values[: arma.p])]))
        if (roots > 1 - 1e-9).any():
            problems.add(f"With these values of {listed(names)} the errors grow without limit.")
