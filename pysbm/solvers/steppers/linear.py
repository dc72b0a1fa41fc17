"""Solving (shift - J) x = r as straight-line code that skips every zero of the Jacobian.

Layered pools couple only to their neighbours, so their part is block tridiagonal; pools without
layers join it through a Schur complement. Nothing is pivoted: a short enough step makes the
diagonal dominant, and the error control shortens any step that a poor pivot spoils.
"""

import operator
from collections.abc import Sequence
from functools import reduce
from typing import Self

from pysbm.errors import ModelError
from pysbm.solvers.compiler import graph
from pysbm.solvers.compiler.derivatives import Slopes, pull_back, slopes
from pysbm.solvers.compiler.graph import ONE, ZERO, Node, Recurrence

type Vector = list[Node]
type Matrix = list[Vector]

_FEW_POOLS = 5


def _dot(left: Sequence[Node], right: Sequence[Node]) -> Node:
    return sum((a * b for a, b in zip(left, right, strict=True)), ZERO)


def _transposed(matrix: Matrix) -> Matrix:
    return [list(column) for column in zip(*matrix, strict=True)]


class _Factors:
    """LU factors, with the pivots' reciprocals on the diagonal."""

    def __init__(self, rows: Matrix) -> None:
        self.rows = rows

    @classmethod
    def of(cls, matrix: Matrix) -> Self:
        rows = [list(row) for row in matrix]
        for k, pivot_row in enumerate(rows):
            pivot_row[k] = 1 / pivot_row[k]
            for row in rows[k + 1 :]:
                row[k] *= pivot_row[k]
                for j in range(k + 1, len(rows)):
                    row[j] -= row[k] * pivot_row[j]
        return cls(rows)

    def solve(self, right: Sequence[Node]) -> Vector:
        x = list(right)
        for i, row in enumerate(self.rows):
            for j in range(i):
                x[i] -= row[j] * x[j]
        for i, row in reversed(list(enumerate(self.rows))):
            for j in reversed(range(i + 1, len(x))):
                x[i] -= row[j] * x[j]
            x[i] *= row[i]
        return x


class _Inverse(_Factors):
    """For a few pools, multiplying by the inverse beats the long chain of a substitution."""

    @classmethod
    def of(cls, matrix: Matrix) -> Self:
        factors, size = _Factors.of(matrix), range(len(matrix))
        units = ([ONE if i == j else ZERO for i in size] for j in size)
        return cls(_transposed([factors.solve(unit) for unit in units]))

    def solve(self, right: Sequence[Node]) -> Vector:
        return [_dot(row, right) for row in self.rows]


class _Adjugate(_Factors):
    """Cramer's rule waits for one division only, but loses digits where the matrix is stiff.

    The last row holds just the determinant's reciprocal.
    """

    @classmethod
    def of(cls, matrix: Matrix) -> Self:
        def minor(rows: Sequence[int], columns: Sequence[int]) -> Node:
            terms = (
                matrix[rows[0]][j] * minor(rows[1:], [*columns[:k], *columns[k + 1 :]]) * (-1) ** k
                for k, j in enumerate(columns if rows else ())
            )
            return sum(terms, ZERO) if rows else ONE

        size = range(len(matrix))
        others = [[k for k in size if k != i] for i in size]
        rows = [[minor(others[j], others[i]) * (-1) ** (i + j) for j in size] for i in size]
        return cls([*rows, [1 / _dot(matrix[0], [row[0] for row in rows])]])

    def solve(self, right: Sequence[Node]) -> Vector:
        return [_dot(row, right) * self.rows[-1][0] for row in self.rows[:-1]]


class _Holes:
    """Placeholders for the inputs of a recurrence. Zeros stay zeros."""

    def __init__(self) -> None:
        self.holes: dict[Node, Node] = {}

    def __call__(self, matrix: Matrix) -> Matrix:
        return [[self._hole(value) for value in row] for row in matrix]

    def _hole(self, value: Node) -> Node:
        if value is ZERO:
            return ZERO
        return self.holes.setdefault(value, graph.placeholder(value.active))

    def sweep(self, carried: Vector, results: Vector, direction: int, layers: int) -> Vector:
        recurrence = Recurrence(list(self.holes.values()), carried, results, direction)
        return graph.sweep(recurrence, list(self.holes), layers)


class _Column:
    """The block Thomas algorithm: ``above``, ``own`` and ``below`` multiply those layers' x."""

    def __init__(
        self, above: Matrix, own: Matrix, below: Matrix, layers: int, kind: type[_Factors]
    ) -> None:
        self.bands, self.layers, self.kind = (above, own, below), layers, kind
        self.coupling, self.factors, _ = self._eliminate([])

    def _eliminate(self, rights: Matrix) -> tuple[Matrix, Matrix, Matrix]:
        """Down the column: each layer's coupling and factors, and what ``rights`` become."""
        holes = _Holes()
        above, own, below, rights = (holes(matrix) for matrix in (*self.bands, rights))
        size = range(len(own))
        carried = [[graph.placeholder() for _ in size] for _ in (*own, *rights)]
        factors = self.kind.of(
            [[own[i][j] - _dot(above[i], carried[j]) for j in size] for i in size]
        )
        rights = [
            [value - _dot(row, previous) for value, row in zip(right, above, strict=True)]
            for right, previous in zip(rights, carried[len(own) :], strict=True)
        ]
        found = [*map(factors.solve, [*_transposed(below), *rights]), *factors.rows]
        flat = [value for row in found for value in row]
        swept = iter(holes.sweep([hole for row in carried for hole in row], flat, 1, self.layers))
        rows = [
            [ZERO if v is ZERO else kept for v, kept in zip(row, swept, strict=False)]
            for row in found
        ]
        return _transposed(rows[: len(own)]), rows[len(carried) :], rows[len(own) : len(carried)]

    def solve(self, right: Vector) -> Vector:
        if all(value is ZERO for value in right):
            return right
        holes, previous = _Holes(), [graph.placeholder() for _ in right]
        factors = self.kind(holes(self.factors))
        terms = zip(holes([right])[0], holes(self.bands[0]), strict=True)
        down = factors.solve([value - _dot(row, previous) for value, row in terms])
        return self._substitute(holes.sweep(previous, down, 1, self.layers), self.coupling)

    def solve_once(self, right: Vector) -> Vector:
        """Carry the one right side down while factorising, where it costs no waiting."""
        coupling, _, [partial] = self._eliminate([right])
        return self._substitute(partial, coupling)

    def _substitute(self, partial: Vector, coupling: Matrix) -> Vector:
        holes, previous = _Holes(), [graph.placeholder() for _ in partial]
        terms = zip(holes([partial])[0], holes(coupling), strict=True)
        up = [reduce(operator.sub, map(operator.mul, row, previous), value) for value, row in terms]
        return holes.sweep(previous, up, -1, self.layers)


def has_positive_pivots(matrix: Matrix) -> Node:
    pivots = (row[i] > 0 for i, row in enumerate(_Factors.of(matrix).rows))
    return reduce(operator.and_, pivots)


def is_banded(state: Vector, found: Sequence[Slopes]) -> bool:
    """Whether the rates in each layer depend on its neighbours alone."""
    layered = (row for place, row in zip(state, found, strict=False) if place.layers)
    return all(distance in (-1, 0, 1) for row in layered for _, distance in row)


class ShiftedJacobian:
    """``shift - J`` for the slopes of ``rates`` in ``state``, factorised.

    No gradient passes through a ``detached`` one, only through what it is solved for. A ``rough``
    one is solved just once, by an iteration that makes up for a few lost digits.
    """

    def __init__(
        self,
        shift: Node,
        rates: Vector,
        state: Vector,
        *,
        detached: bool = False,
        rough: bool = False,
    ) -> None:
        self.slopes = found = slopes(rates, state)
        self.state, self.rough = state, rough
        self._active_border: Matrix = []
        held = graph.detached if detached else graph.as_node
        self.layers = max(place.layers for place in state)
        self.layered = [i for i, place in enumerate(state) if place.layers]
        self.single = [i for i, place in enumerate(state) if not place.layers]
        if not is_banded(state, found):
            raise ModelError(
                "A layer's rates depend on pools beyond its neighbours, which this solver cannot "
                'follow. Use solver="cvodes".'
            )

        def block(rows: Sequence[int], columns: Sequence[int], distance: int = 0) -> Matrix:
            return [
                [
                    (shift if i == j and not distance else ZERO)
                    - held(found[i].get((state[j], distance), ZERO))
                    for j in columns
                ]
                for i in rows
            ]

        corner = block(self.single, self.single)
        self.column: _Column | None = None
        if self.layered:
            above, own, below = (block(self.layered, self.layered, d) for d in (-1, 0, 1))
            kind = _Adjugate if rough and len(own) <= 3 else _Factors
            self.column = _Column(above, own, below, self.layers, kind)
            self._active_border = [self._border_row(rates[i], state) for i in self.single]
            self.border = [[*map(held, row)] for row in self._active_border]
            edges = _transposed(block(self.layered, self.single))
            self.responses = [self.column.solve(edge) for edge in edges]
            for row, border in zip(corner, self.border, strict=True):
                for j, response in enumerate(self.responses):
                    row[j] -= graph.total(_dot(border, response), self.layers)
        self.reduced = corner
        self.corner = (_Inverse if len(corner) <= _FEW_POOLS else _Factors).of(corner)

    def _border_row(self, rate: Node, state: Vector) -> Vector:
        # Reverse mode gives one rate's slope in every layer at once.
        holes = [graph.load("hole", i, state[i].layers, state[i].pace, True) for i in self.layered]
        places = [state[i] for i in self.layered]
        [opened] = graph.substitute([rate], dict(zip(places, holes, strict=True)))
        pulled = pull_back([(opened, ONE)])
        row = [-pulled.get(hole, ZERO) for hole in holes]
        return graph.substitute(row, dict(zip(holes, places, strict=True)))

    @property
    def factors(self) -> Vector:
        layered = [*self.column.factors, *self.column.coupling] if self.column else []
        return [value for row in (*self.corner.rows, *layered) for value in row]

    @property
    def is_saddle(self) -> Node:
        """Whether the determinant is negative, so that some disturbance grows steadily."""
        layered = self.column.factors if self.column else []
        pivots = [
            row[i]
            for rows in (layered, _Factors.of(self.reduced).rows)
            for i, row in enumerate(rows)
        ]
        half = graph.add_up(graph.total(pivot < 0, pivot.layers) for pivot in pivots) * 0.5
        return graph.floor(half) < half

    def solve_implicitly(self, right: Sequence[Node]) -> Vector:
        """For a ``detached`` one: the solution, with its whole gradient all the same.

        That follows from the equations that it meets, for one more solve. Going back through the
        factorisation would cost several.
        """
        solution = dict(zip(self.state, map(graph.detached, self.solve(right)), strict=True))
        moved = [
            value
            + sum(
                slope * graph.shift(solution[place], distance, self.layers)
                if distance
                else slope * solution[place]
                for (place, distance), slope in found.items()
                if distance is not None
            )
            for value, found in zip(right, self.slopes, strict=True)
        ]
        layered = [solution[self.state[i]] for i in self.layered]
        for i, border in zip(self.single, self._active_border, strict=False):
            moved[i] -= graph.total(_dot(border, layered), self.layers)
        return [*map(graph.steered, solution.values(), self.solve(moved))]

    def solve(self, right: Sequence[Node]) -> Vector:
        single = [right[i] for i in self.single]
        if self.column is None:
            return self.corner.solve(single)
        solve = self.column.solve_once if self.rough and not single else self.column.solve
        layered = solve([right[i] for i in self.layered])
        fed = (graph.total(_dot(border, layered), self.layers) for border in self.border)
        single = self.corner.solve([value - gain for value, gain in zip(single, fed, strict=True)])
        for value, response in zip(single, self.responses, strict=True):
            layered = [x - value * part for x, part in zip(layered, response, strict=True)]
        solution = dict(zip([*self.single, *self.layered], [*single, *layered], strict=True))
        return [solution[i] for i in range(len(right))]
