"""Write the gallery from the models' definitions: python models/generate.py"""

import inspect
import textwrap
from collections.abc import Iterable, Sequence
from pathlib import Path

from studies import STUDIES

from pysbm import SoilModel, models
from pysbm.system import System
from pysbm.system.printing import limits, text

FOLDER = Path(__file__).parent
NOTICE = "Written by `python models/generate.py` from the definitions in `pysbm/models/`."


def files() -> dict[str, str]:
    """Return the text of each file in the gallery, by its path there."""
    catalogue, written = models.catalogue(), {}
    for name, model in catalogue.items():
        written[f"{name}/README.md"] = page(name, model)
        written[f"{name}/study.toml"] = STUDIES[name].replace("MODEL", name).lstrip()
    rows = [(f"[{n}]({n}/README.md)", m.system.description) for n, m in catalogue.items()]
    parts = [
        "# Models",
        "Each folder has a page on its model, and a study file that runs on "
        "[small tables](../data/README.md):\n\n```sh\npysbm run models/rothc\n```",
        "Each study samples its posterior, and says whether the chains converged. Most take "
        "seconds, and\n`century`, `millennial` and `himmeli` a minute or more. The studies of "
        "`millennial` and `forest` hold\nmost parameters at their defaults. The tables are shared, "
        "so a model need not fit them well: `one_pool`\nand `mesc` do not.",
        table(["Model", "What it is"], rows),
        NOTICE,
    ]
    return written | {"README.md": "\n\n".join(parts) + "\n"}


def page(name: str, model: SoilModel) -> str:
    system = model.system
    pace = "continuous" if system.step is None else f"in fixed steps of {system.step:g}"
    column = f" It has {len(system.thickness)} layers." * bool(system.thickness)
    pools = [
        (code(n), p.unit, p.initial is not None and code(text(p.initial)), p.description)
        for n, p in system.pools.items()
    ]
    parameters = [
        (
            code(n),
            p.default is not None and f"{p.default:g}",
            p.unit,
            p.prior,
            limits(p),
            p.description,
        )
        for n, p in system.parameters.items()
    ]
    drivers = [
        (
            code(n),
            d.unit,
            d.default is not None and f"{d.default:g}",
            d.description,
            shared(d.shared),
        )
        for n, d in (system.drivers | system.events).items()
    ]
    outputs = [
        (code(n), unit, system.outputs[n].description if n in system.outputs else "a flux")
        for n, unit in system.observable.items()
        if n not in system.pools
    ]
    equations = (
        textwrap.fill(f"{text(left)} = {text(right)}", 100, subsequent_indent="    ")
        for left, right in system.equations()
    )
    sections = {
        "Pools": table(["Name", "Unit", "Starts at", "Meaning"], pools),
        "Parameters": table(["Name", "Default", "Unit", "Prior", "Range", "Meaning"], parameters),
        "Drivers": table(["Name", "Unit", "Default", "Meaning", "From shared names"], drivers),
        "Outputs": table(["Name", "Unit", "Meaning"], outputs),
        "Variants": variants(model),
        "Equations": "```text\n" + "\n".join(equations) + "\n```",
    }
    parts = [
        f"# {name}",
        f"{system.description} Time is in {system.time_unit}s, {pace}.{column}",
        f"Source: {system.source}.",
        f"```sh\npysbm run models/{name}   # fits study.toml\n```",
        diagram(system),
        *(f"## {title}\n\n{body}" for title, body in sections.items() if body),
        NOTICE,
    ]
    return "\n\n".join(parts) + "\n"


def diagram(system: System) -> str:
    """A Mermaid chart. Names take a prefix, since some are words of that language."""
    arrows = dict.fromkeys(
        (source, target, None if target else name) for source, target, name, _ in system.flows()
    )
    lines = [
        f"{f'p_{source}[{source}]' if source else 'inputs([inputs])'} --> "
        + (f"p_{target}[{target}]" if target else f"x_{name or 'loss'}([{name or 'loss'}])")
        for source, target, name in arrows
    ]
    return "```mermaid\nflowchart LR\n" + textwrap.indent("\n".join(lines), "    ") + "\n```"


def variants(model: SoilModel) -> str:
    if not model.variants:
        return ""
    options = ", ".join(f"{name}={value!r}" for name, value in model.variants.items())
    about = inspect.cleandoc(model.about_variants).replace("``", "`")
    return f"{code(f'variant({options})')} gives this page's model.\n\n{about}".strip()


def shared(derivations: Iterable[object]) -> str:
    return ", or else ".join(code(str(derivation)) for derivation in derivations)


def code(words: str) -> str:
    return f"`{words}`"


def table(headers: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Leave out the columns that are empty, and a table with no rows."""
    kept = [n for n in range(len(headers)) if any(row[n] for row in rows)]
    lines = (
        "| " + " | ".join(str(row[n] or "").replace("|", r"\|") for n in kept) + " |"
        for row in (headers, ["---"] * len(headers), *rows)
    )
    return "\n".join(lines) if rows else ""


if __name__ == "__main__":
    for path, content in files().items():
        (FOLDER / path).parent.mkdir(exist_ok=True)
        (FOLDER / path).write_text(content, encoding="utf-8", newline="\n")
