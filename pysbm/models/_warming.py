"""What CON and AWB share in Xie et al. (2020): temperature, inputs, starting pools and priors."""

import sympy

from pysbm.models.modifiers import arrhenius
from pysbm.soil_model import SoilModel
from pysbm.system import Prior

SOURCE = "Xie, Romero-Olivares, Guindani and Allison 2020, Biogeosciences 17, 4043"
CARBON = "mg C g^-1"
FLUX = f"{CARBON} hour^-1"


class WarmingModel(SoilModel):
    """A soil whose starting pools rest at ``T_ref``; some rates are derived to make it so."""

    def __init__(self, name: str, description: str) -> None:
        super().__init__(name, time_unit="hour", description=description, source=SOURCE)
        self.T = self.driver(
            "temperature", unit="K", lower=200, upper=350, description="of the soil"
        )
        self.T_ref = self.constant("T_ref", 283.15, "K", "temperature at which the soil is at rest")
        self.I_S = self.constant("I_S", 9e-4, FLUX, "input to soil organic carbon")
        self.I_D = self.constant("I_D", 1e-4, FLUX, "input to dissolved carbon")

    def constant(self, name: str, value: float, unit: str, description: str) -> sympy.Symbol:
        return self.parameter(name, value, unit=unit, lower=0, description=description)

    def resting_pool(self, name: str, size: float, description: str) -> tuple[sympy.Symbol, ...]:
        """The pool, and the parameter for its size at rest."""
        at_rest = self.constant(f"{name}0", size, CARBON, f"{description} at rest")
        return self.pool(name, unit=CARBON, initial=at_rest, description=description), at_rest

    def uncertain(
        self,
        name: str,
        mean: float,
        bounds: tuple[float, float],
        description: str,
        unit: str | None = None,
    ) -> sympy.Symbol:
        """A parameter whose prior is normal, with half its mean as standard deviation."""
        prior = Prior("Normal", mu=mean, sigma=mean / 2)
        return self.parameter(
            name, mean, unit=unit, prior=prior, bounds=bounds, description=description
        )

    def warming(self, name: str, of: str) -> sympy.Expr:
        """The Arrhenius factor, with an activation energy of its own."""
        energy = self.uncertain(name, 50, (10, 90), f"activation energy of {of}", "kJ/mol")
        return arrhenius(self.T, energy, self.T_ref)
