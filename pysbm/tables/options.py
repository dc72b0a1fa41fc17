"""The base of settings that users write by hand."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from pysbm.errors import DataError, unknown_name

if TYPE_CHECKING:
    from pydantic._internal._model_construction import ModelMetaclass
else:
    ModelMetaclass = type(BaseModel)


class _PlainErrors(ModelMetaclass):
    """Makes ``Table(...)`` raise our own error. An ``__init__`` would also run when nested."""

    def __call__(cls, first: Any = None, /, **settings: Any) -> Any:
        if first is not None:  # As in Table("jars.csv", ...).
            name = next(iter(cls.model_fields))  # type: ignore[attr-defined]
            if name in settings:
                raise DataError(f"{cls.__name__}: {name} is given twice.")
            settings[name] = first
        return cls.parse(settings, cls.__name__)  # type: ignore[attr-defined]


class Options(BaseModel, metaclass=_PlainErrors):
    """Frozen settings that refuse unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        populate_by_name=True,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            known = [field.alias or name for name, field in cls.model_fields.items()]
            unknown = [key for key in given if key not in known and key not in cls.model_fields]
            if unknown:
                raise ValueError(" ".join(unknown_name("key", key, known) for key in unknown))
        return given

    @classmethod
    def parse(cls, given: Any, where: str) -> Self:
        """Validate ``given``, raising a ``DataError`` whose messages begin with ``where``."""
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise DataError(*(_reword(problem, where) for problem in error.errors())) from None


def _reword(problem: Mapping[str, Any], where: str) -> str:
    place = ".".join([where, *map(str, problem["loc"])])
    return f"{place}: {problem['msg'].removeprefix('Value error, ')}"
