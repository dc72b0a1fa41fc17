"""What an observed variable measures."""

from typing import Any, Literal

from pydantic import Field

from pysbm.tables.options import Options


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
    errors: dict[str, Any] = Field(default_factory=dict)

    def model_post_init(self, context: Any) -> None:
        if self.contrast == "difference" and self.control is None:
            raise ValueError("A contrast needs a control: name the control series.")
        if self.root is not None and self.efflux != "total":
            raise ValueError('A root term needs efflux = "total".')
