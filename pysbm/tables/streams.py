"""What an observed variable measures."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from pysbm.tables.options import Options


def _plain_data(given: Any) -> Any:
    """Return settings as JSON data, because they are stored with the tables."""
    if hasattr(given, "to_dict"):
        given = given.to_dict()
    if isinstance(given, Mapping):
        return {name: _plain_data(value) for name, value in given.items()}
    if given is None or isinstance(given, str | int | float | list):
        return given
    raise ValueError(f"{type(given).__name__} is not plain data. Write a prior as a pysbm.Prior.")


class Stream(Options):
    """How one ``variable`` of the observations relates to a model.

    Attributes
    ----------
    output
        An expression of the model's outputs, drivers and parameters. By default, the output
        with the variable's name.
    kind
        A value at an instant, a mean or total from ``time`` to ``end``, or a total since the
        start of the run.
    control, contrast
        The series that the values are relative to, and whether as a ratio or a difference.
    efflux, root
        Whether a field efflux includes roots, and the expression for their share.
    unit
        The unit of rows that give none.
    errors
        Settings of the error model.
    """

    output: str | None = None
    kind: Literal["instant", "mean", "total", "cumulative"] | None = None
    control: str | None = None
    contrast: Literal["ratio", "difference"] = "ratio"
    efflux: Literal["heterotrophic", "total"] | None = None
    root: str | None = None
    unit: str | None = None
    errors: Annotated[dict[str, Any], BeforeValidator(_plain_data)] = Field(default_factory=dict)

    def model_post_init(self, context: Any) -> None:
        if self.contrast == "difference" and self.control is None:
            raise ValueError("A contrast needs a control: name the control series.")
        if self.root is not None and self.efflux != "total":
            raise ValueError('A root term needs efflux = "total".')
