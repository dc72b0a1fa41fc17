"""``SoilModel``: the front that users hold."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from pysbm.caches import explained
from pysbm.errors import ModelError, check_keys, unknown_name
from pysbm.solvers.runs import SPINUP_KEYS
from pysbm.solvers.settings import HAND_BUILT, SIMULATION, Limits, Solver
from pysbm.system import Builder, Prior, System, printing
from pysbm.system.expressions import as_expression
from pysbm.system.radiocarbon import Dating, has_radiocarbon, with_radiocarbon
from pysbm.system.tracing import inert_pools
from pysbm.tables import Data

if TYPE_CHECKING:
    import pymc as pm
    import xarray as xr

    from pysbm.calibration.recipe import Recipe
    from pysbm.direct import Experiment
    from pysbm.solvers import SystemSimulator

type SolverChoice = str | Mapping[str, Any] | Solver
type Initial = Mapping[str, Any] | str | None


class SoilModel(Builder):
    """A soil model, written once as pools and the fluxes between them.

    Parameters
    ----------
    name
        How results and messages refer to it.
    time_unit
        The unit of every rate, such as ``"hour"``, ``"day"``, ``"month"`` or ``"year"``.
    step
        For a model published as a fixed step, its length. Otherwise time is continuous.
    solver
        The method that ``"auto"`` stands for, where the model is made for one.
    seasonal
        Whether the mean of its drivers would mislead, so that it rests in a cycle of them.
    description, source
        Shown wherever the model is.

    Examples
    --------
    >>> decay = SoilModel("decay", time_unit="day")
    >>> C, k, u = decay.pool("C"), decay.parameter("k", 0.1), decay.driver("u")
    >>> decay.flux(None, C, u)
    >>> decay.flux(C, None, k * C)
    >>> float(decay.steady_state(drivers={"u": 2.0})["C"])
    20.0
    """

    _define: Callable[..., "SoilModel"] | None = None
    _options: Mapping[str, Any] = {}
    default_settings: Mapping[str, Any] = {}
    dating = Dating()

    @staticmethod
    def with_variants(define: Callable[..., "SoilModel"], **options: Any) -> "SoilModel":
        """Return ``define(**options)``, whose ``variant`` calls ``define`` with other options."""
        model = define(**options)
        model._define, model._options = define, options
        return model

    @property
    def name(self) -> str:
        return self.system.name

    @property
    def variants(self) -> dict[str, Any]:
        """The options of ``variant``, with their present values."""
        options = inspect.signature(self._define).parameters if self._define else {}
        return {name: self._options.get(name, option.default) for name, option in options.items()}

    @property
    def about_variants(self) -> str:
        """What the definition says of its options."""
        return getattr(self._define, "func", self._define).__doc__ or "" if self._define else ""

    def variant(self, **options: Any) -> "SoilModel":
        """Another model from the same definition, as in ``awb.variant(kinetics="eca")``."""
        for name in options.keys() - self.variants.keys():
            raise ModelError(unknown_name(f"option of {self.name}:", name, self.variants))
        return (
            self.with_variants(self._define, **{**self._options, **options})
            if self._define
            else self
        )

    def defaults(self, **settings: Any) -> None:
        """State the ``vary``, ``errors`` and ``initial`` that hold where a caller gives none."""
        check_keys("default setting", settings, ("vary", "errors", "initial"))
        self.default_settings = {**self.default_settings, **settings}

    def with_radiocarbon(self, *, given_start: bool = False) -> Self:
        """This model with the outputs ``D14C_bulk``, ``D14C_respired`` and ``D14C_<pool>``.

        Tables with an ``atmosphere`` add them unasked. With a ``given_start`` in place of a
        computed one, each pool begins at the Δ14C of its parameter ``D14C0_<pool>``.
        """
        if has_radiocarbon(self.system):
            return self
        return self._with(with_radiocarbon(self.system, self.dating, given_start=given_start))

    def driven_by(self, **formulas: Any) -> Self:
        """This model with drivers that are expressions, as in ``xi="1 + sin(2 * pi * time)"``."""
        expressions = {name: as_expression(formula) for name, formula in formulas.items()}
        return self._with(self.system.driven_by(expressions))

    def __call__(self, data: Any, *, solver: SolverChoice = "auto", **settings: Any) -> "pm.Model":
        """Return an ordinary PyMC model of ``data``. Nothing is compiled or sampled yet.

        ``settings`` are ``priors``, ``fixed``, ``vary``, ``errors`` and ``initial``: see
        ``pysbm.calibration.build_model``.
        """
        return self.recipe(data, solver=solver, **settings).build()

    @explained()
    def recipe(self, data: Any, *, solver: SolverChoice = "auto", **settings: Any) -> "Recipe":
        """Return the model, the tables and the settings as plain data, with defaults filled in."""
        from pysbm.calibration.defaults import with_defaults
        from pysbm.calibration.recipe import Recipe

        if not isinstance(data, Data):
            raise ModelError(
                f"Expected a pysbm.Data, not a {type(data).__name__}: try Data(table)."
            )
        check_keys("setting", settings, ("priors", "fixed", "vary", "errors", "initial"))
        settings = {name: value for name, value in settings.items() if value is not None}
        depth = self.system.parameters.get("depth") or self.system.drivers.get("depth")
        stated = (
            each for each in map(settings.get, ("fixed", "priors")) if isinstance(each, Mapping)
        )
        if depth and depth.unit == "cm" and not any("depth" in each for each in stated):
            data = data.with_sampled_depth()
        model, data, fixed = self._fitted_to(data, settings.get("fixed"), settings.get("initial"))
        settings |= {"fixed": fixed} if "fixed" in settings else {}
        simulator = model.simulator(solver)
        data, settings = with_defaults(self.default_settings, simulator, data, settings)
        return Recipe(simulator, data, **settings)

    def simulator(self, solver: SolverChoice = "auto") -> "SystemSimulator":
        from pysbm.solvers import SystemSimulator

        return SystemSimulator(self.system, solver)

    def simulate(
        self,
        times: Any,
        params: Mapping[str, Any] | None = None,
        initial: Initial = None,
        drivers: Any = None,
        *,
        events: Any = None,
        solver: SolverChoice = "auto",
        **tables: Any,
    ) -> "xr.Dataset":
        """Return the pools and outputs at ``times``.

        Parameters
        ----------
        times
            Numbers in the model's unit, or dates if the drivers have dates.
        params
            Values that replace the defaults: numbers, or a dict or Series by site. A plain vector
            follows the order of the results: by site and then series, with 2 before 10.
        initial
            Starting pools that replace the model's own, or ``"steady"`` or ``"periodic"``;
            with an inert pool, ``{"method": "steady", "IOM": 2.7}``.
        drivers, events, **tables
            As for ``pysbm.Data``; ``drivers`` may be such an object. Several sites or series
            give the result those dimensions.
        """
        tables |= {"drivers": drivers, "events": events}
        experiment, results = self._run(solver, SIMULATION, times, params, initial, tables)
        return experiment.labelled(results)

    def solve(
        self,
        times: Any,
        params: Mapping[str, Any] | None = None,
        initial: Initial = None,
        drivers: Any = None,
        *,
        events: Any = None,
        solver: SolverChoice = "auto",
        **tables: Any,
    ) -> dict[str, Any]:
        """Like ``simulate``, but takes and returns PyTensor variables, with gradients.

        A failed solve gives infinite results, and so a log-density of minus infinity.
        """
        import pytensor.tensor as pt

        tables |= {"drivers": drivers, "events": events}
        experiment, results = self._run(solver, HAND_BUILT, times, params, initial, tables)
        return {name: pt.as_tensor(result) for name, result in experiment.shaped(results).items()}

    def steady_state(
        self,
        params: Mapping[str, Any] | None = None,
        drivers: Any = None,
        *,
        initial: Mapping[str, Any] | None = None,
        failures: str = "raise",
        **tables: Any,
    ) -> "xr.Dataset":
        """Return the pools and outputs at rest under the time mean of the drivers.

        A spin-up table takes their place, and a seasonal model rests in a cycle of them.
        ``initial`` gives inert pools their size, and is the first guess for the others. With
        ``failures="keep"``, a site with no steady state gets NaN, and its reason in ``failure``.
        """
        experiment, params = self._experiment(
            "auto", SIMULATION, params, "steady", drivers=drivers, **tables
        )
        return experiment.labelled(experiment.at_rest(params, initial, failures))

    def ages(
        self,
        params: Mapping[str, Any] | None = None,
        drivers: Any = None,
        *,
        quantiles: Sequence[float] = (0.05, 0.5, 0.95),
        ages: Sequence[float] = (),
        **tables: Any,
    ) -> "xr.Dataset":
        """Return how old the carbon is at rest, and how old as it leaves. All times are years.

        The results are ``age_mean``, ``transit_mean`` and each ``pool_age``; ``age_quantile`` and
        ``transit_quantile``; and ``age_density``, ``transit_density``, ``age_cdf`` and
        ``transit_cdf`` at ``ages``. Inert pools are left out. A site with no steady state is NaN.
        """
        from pysbm.turnover import ages_in

        experiment, params = self._experiment(
            "auto", SIMULATION, params, "steady", drivers=drivers, **tables
        )
        return ages_in(experiment, params, quantiles, ages)

    def balance(
        self,
        times: Any,
        params: Mapping[str, Any] | None = None,
        initial: Initial = None,
        drivers: Any = None,
        *,
        element: str = "C",
        events: Any = None,
        solver: SolverChoice = "auto",
        **tables: Any,
    ) -> "xr.Dataset":
        """Return an element's ``stock``, and the ``inflow`` and ``outflow`` since the start."""
        stock, inflow, outflow = self.system.budget(element)
        tables |= {"drivers": drivers, "events": events}
        wanted = {"stock": stock}, {"inflow": inflow, "outflow": outflow}
        experiment, results = self._run(solver, SIMULATION, times, params, initial, tables, *wanted)
        return experiment.labelled(results)

    def __repr__(self) -> str:
        return printing.describe(self.system)

    def _repr_markdown_(self) -> str:
        return printing.markdown(self.system)

    def _start(self, initial: Initial) -> Initial:
        return self.default_settings.get("initial") if initial is None else initial

    def _with(self, system: System) -> Self:
        model = copy(self)
        model.system, model._define = system, None
        return model

    def _fitted_to(self, data: Data, values: Any, initial: Initial) -> tuple[Self, Data, Any]:
        """Add radiocarbon if the tables call for it, and let a constant be given either way."""
        model, is_given = self, self._is_given(self._start(initial))
        constants: dict[str, Any] = {}
        named = {data.streams[name].output for name in data.radiocarbon_streams}
        if data.atmosphere is not None or named - {*self.system.observable}:
            model = self.with_radiocarbon(given_start=is_given)
        if has_radiocarbon(model.system) and model.system.seeks_radiocarbon and is_given:
            raise ModelError("From given pools, use with_radiocarbon(given_start=True).")
        if isinstance(values, Mapping):
            drivers = self.system.drivers
            constants = {
                str(n): v for n, v in values.items() if str(n) in drivers and np.isscalar(v)
            }
            values = {name: value for name, value in values.items() if str(name) not in constants}
        return model, data.for_model(model.system.parameters, constants), values

    def _is_given(self, initial: Initial) -> bool:
        """Whether the carbon starts from stated pools, so that the radiocarbon must too."""
        settings = initial if isinstance(initial, Mapping) else {"method": initial}
        keys = {"total", *SPINUP_KEYS, *self.system.pools} - {*inert_pools(self.system)}
        usual = "given" if keys & {*map(str, settings)} else None
        return settings.get("method", usual) in ("given", "spinup")

    def _run(
        self,
        solver: SolverChoice,
        use: Limits,
        times: Any,
        params: Any,
        initial: Initial,
        tables: Mapping[str, Any],
        *wanted: Any,
    ) -> tuple["Experiment", Any]:
        initial = self._start(initial)
        experiment, params = self._experiment(solver, use, params, initial or "given", **tables)
        return experiment, experiment.at_times(times, params, initial, *wanted)

    def _experiment(
        self, solver: SolverChoice, use: Limits, params: Any, initial: Initial, **tables: Any
    ) -> tuple["Experiment", Any]:
        """The experiment, and those of ``params`` that are not drivers."""
        from pysbm.direct import Experiment

        settings = Solver.of(solver).for_use(use)
        experiment = Experiment(self.simulator(settings), tables)
        model, data, params = self._fitted_to(experiment.data, params, initial)
        if model is not self or data is not experiment.data:
            experiment = Experiment(model.simulator(settings), {"drivers": data})
        return experiment, params

    def _as_prior(self, prior: Any) -> Prior:
        if isinstance(prior, Prior):
            return prior
        from pysbm.calibration.priors import to_prior

        return to_prior(prior)
