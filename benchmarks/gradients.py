"""Time one value and gradient of AWB: pysbm against diffrax, sunode and pymc.ode.

    python benchmarks/gradients.py

Thirteen years after a warming of 3 K, with respect to nine parameters. Each contender runs at the
loosest tolerance that keeps the relative error of its gradient within 1e-5.
"""

import warnings
from typing import Any

import awb_equations as equations
import harness
import numpy as np
import pytensor
import pytensor.tensor as pt
import sympy
from awb_equations import PARAMETERS, START, THETA, TIMES, WARMED, misfit
from harness import Contender, Family, figure
from pymc.ode import DifferentialEquation

import pysbm

DEFAULT, CVODES = "pysbm, auto", "pysbm, cvodes"
SUNODE = "sunode, adjoint"
DIFFRAX = [
    ("Tsit5", "forward"),
    ("Tsit5", "reverse"),
    ("Bosh3", "forward"),
    ("Kvaerno5", "forward"),
]


def reference_gradient() -> np.ndarray:
    """Differentiate a very tight SciPy solution by complex steps."""

    def loss(theta: np.ndarray) -> complex:
        c = equations.coefficients(theta, WARMED, np.exp)
        pools = equations.solve_tightly(c, START + 0j, TIMES)
        return misfit(equations.respiration(pools, c))

    return np.array([loss(THETA + 1e-30j * unit).imag / 1e-30 for unit in np.eye(len(THETA))])


def with_pysbm(method: str) -> Family:
    def contender(tolerance: float) -> Contender:
        theta = pt.vector("theta", shape=THETA.shape)
        run = pysbm.models.awb.solve(
            TIMES,
            params=dict(zip(PARAMETERS, theta, strict=True)),
            drivers={"temperature": WARMED},
            solver=pysbm.Solver(method, rtol=tolerance),
        )
        return harness.from_pytensor(misfit(run["respiration"]), theta, THETA)

    return contender


def with_diffrax(solver: str, mode: str) -> Family:
    jax = harness.load_jax()
    import diffrax

    jnp = jax.numpy
    forward = mode == "forward"

    def loss(c: Any, tolerance: Any) -> tuple[Any, Any]:
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, pools, c: jnp.stack(equations.slope(pools, c))),
            getattr(diffrax, solver)(),
            t0=0.0,
            t1=TIMES[-1],
            dt0=100.0,
            y0=START,
            args=c,
            saveat=diffrax.SaveAt(ts=TIMES),
            stepsize_controller=diffrax.PIDController(rtol=tolerance, atol=tolerance / 100),
            # With a checkpoint for every step, reverse mode recomputes nothing.
            adjoint=diffrax.ForwardMode() if forward else diffrax.RecursiveCheckpointAdjoint(512),
            throw=False,
        )
        value = misfit(equations.respiration(solution.ys.T, c))
        return value, value

    def gradient_and_value(theta: Any, tolerance: Any) -> tuple[Any, Any]:
        # Forward mode carries the 7 coefficients' tangents, not the 9 parameters'.
        c, pull = jax.vjp(lambda x: jnp.stack(equations.coefficients(x, WARMED, jnp.exp)), theta)
        by_c, value = (jax.jacfwd if forward else jax.grad)(loss, has_aux=True)(c, tolerance)
        return pull(by_c)[0], value

    return harness.from_jax(gradient_and_value, THETA)


def with_sunode() -> Family:
    import sunode

    pools, c, theta = sympy.symbols("y:4"), sympy.symbols("c:7"), sympy.symbols("theta:9")
    coefficients = sympy.Matrix(equations.coefficients(theta, WARMED, sympy.exp))
    prepare = sympy.lambdify([theta], [list(coefficients), coefficients.jacobian(theta)], cse=True)
    term = misfit(np.array([equations.respiration(pools, c)]))
    observe = sympy.lambdify([pools, c], [term, *(term.diff(x) for x in pools + c)], cse=True)
    problem = sunode.symode.SympyProblem(
        params={"c": (7,)},
        states={"y": (4,)},
        rhs_sympy=lambda t, state, params: {"y": np.array(equations.slope(state.y, params.c))},
        derivative_params=[("c",)],
    )
    solver = sunode.solver.AdjointSolver(problem, interpolation="hermite", checkpoint_n=1000)
    solution, by_c, by_start = solver.make_output_buffers(TIMES)

    def gradient() -> np.ndarray:
        values, jacobian = prepare(THETA)
        solver.set_derivative_params(np.array(values).view(solver.derivative_params_dtype)[0])
        solver.solve_forward(0.0, TIMES, START, solution)
        observed = np.array(np.broadcast_arrays(*observe(solution.T, values)))
        solver.solve_backward(TIMES[-1], 0.0, TIMES, observed[1:5].T, by_c, by_start)
        return (by_c + observed[5:].sum(axis=1)) @ jacobian

    def contender(tolerance: float) -> Contender:
        # This is how sunode's README loosens the backward pass from its default of 1e-10.
        lib, memory, backward = sunode._cvodes.lib, solver._ode, solver._odeB
        lib.CVodeSStolerances(memory, tolerance, tolerance)
        lib.CVodeSStolerancesB(memory, backward, tolerance, tolerance)
        lib.CVodeQuadSStolerancesB(memory, backward, tolerance, tolerance)
        return Contender(gradient)

    return contender


def with_pymc_ode() -> Contender:
    """It has no tolerance to set."""
    ode = DifferentialEquation(
        lambda y, t, c: equations.slope([y[i] for i in range(4)], [c[i] for i in range(7)]),
        TIMES,
        n_states=4,
        n_theta=7,
    )
    theta = pt.vector("theta", shape=THETA.shape)
    c = equations.coefficients(list(theta), WARMED, pt.exp)
    solution = ode(START, pt.stack(c))
    loss = misfit(equations.respiration([solution[:, i] for i in range(4)], c))
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # About its own Op.
        gradient = pt.grad(loss, theta)
    function = pytensor.function([theta], [gradient, loss], mode="FAST_COMPILE")
    return Contender(lambda: function(THETA)[0])


def main() -> None:
    harness.pin_to_one_core()
    harness.print_machine("sundials4py", "jax", "diffrax", "sunode")
    reference = reference_gradient()

    def error(contender: Contender) -> float:
        return harness.relative_error(contender.gradient(), reference, THETA)

    families = {DEFAULT: with_pysbm("auto"), "pysbm, rosenbrock": with_pysbm("rosenbrock")}
    if harness.available("sundials4py"):
        families[CVODES] = with_pysbm("cvodes")
    if harness.available("diffrax"):
        families |= {f"diffrax, {s}, {mode}": with_diffrax(s, mode) for s, mode in DIFFRAX}
    if harness.available("sunode"):
        families[SUNODE] = with_sunode()
    contenders = {name: harness.tuned(family, error) for name, family in families.items()}
    contenders["pymc.ode"] = with_pymc_ode()

    loops = {(name, "called"): harness.repeated(c.gradient) for name, c in contenders.items()}
    loops |= {(name, "native"): c.native for name, c in contenders.items() if c.native}
    seconds = harness.time_interleaved(loops, rounds=21)
    called = {name: seconds[name, "called"] for name in contenders}
    native = {name: seconds.get((name, "native"), called[name]) for name in contenders}
    harness.print_table(
        "One AWB value and gradient, CPU microseconds",
        ["contender", "tolerance", "gradient error", "called from Python", "in a compiled loop"],
        [
            (
                name,
                f"{contender.tolerance:.0e}" if contender.tolerance else "fixed",
                f"{error(contender):.1e}",
                figure(called[name] * 1e6),
                figure(native[name] * 1e6) if contender.native else "-",
            )
            for name, contender in contenders.items()
        ],
    )
    comparisons = [(DEFAULT, "diffrax", 15), (DEFAULT, SUNODE, 100), (CVODES, SUNODE, 2)]
    targets = []
    for label, seconds in [("from Python", called), ("compiled loop", native)]:
        for ours, peer, target in [*comparisons, (DEFAULT, "pymc.ode", None)]:
            best = min((n for n in seconds if n.startswith(peer)), key=seconds.get, default=None)
            if best and ours in seconds:
                targets.append(
                    (f"{ours} against {best} ({label})", seconds[best] / seconds[ours], target)
                )
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
