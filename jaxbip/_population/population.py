"""One ODE over many subjects as a forward model."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, Self

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from .._core.functions import optional_function
from .._core.inputs import PyTree, as_number, as_vector, epsilon, on_device, squeezed
from .._core.module import replaced
from .._forward.ode.adaptive import Integrator, integrate
from .._forward.ode.dynamics import Dynamics
from .._forward.ode.frozen_grid import on_frozen_grid
from .._forward.ode.integrated import DEFAULT_STEPS, IntegratedModel, as_integrator
from .._forward.ode.system import Event, StateFunction, System, as_events
from .._forward.ode.times import Timeline
from .._problem.forward import FrozenGrid
from .._runtime.batch import vectorised
from .._sample.sampler import Sampler
from .grid import FrozenPopulation, Lattice, grid_of
from .records import Records, as_names, column_names, read_records
from .sampler import PopulationSampler
from .subject import Subject, as_jump

_SAME_TIME = 16  # roundings, within which doses are added up; a timeline merges closer breaks


class Population(IntegratedModel):
    """G(u) has an entry for each row of a table: what is observed of its subject at its time.

    Every subject follows z' = vector_field(t, z, u) with its own u. That is the problem's dict of
    unknowns, in which each of the `effects` is cut down to the subject's row, together with the
    subject's `covariates`. So no subject can read another's effects.

    Args:
        vector_field, initial_state: for one subject, as for `ODE`.
        table: a data frame, a dict of columns or a record array, with rows in any order.
        effects: the names of the unknowns whose first axis runs over the sorted `subjects`.
        parameters: a function of the subject's u. The other functions get its result as their u.
        observe: `(t, z, u) -> prediction` at one time; by default the whole state.
        into: the key or index of the state's entry to which doses are added.
        jump: `(t, z, u, amount) -> z`, for doses that act in another way. A dose acts before an
            observation at the same time, and doses at the same time are added up.
        covariates: the names of columns that hold one number for each subject.
        subject, time, value, dose: the names of those columns. `value` may list several, if
            `observe` returns as many numbers.
        t0: the initial time, or None for the time of each subject's first row.
        breaks: further times on which the solver lands for every subject.
        events, solver, rtol, atol, max_steps: as for `ODE`.

    Attributes:
        data: the values in the order of the table's rows, with NaN where there are none.
    """

    subject: Subject
    integrator: Integrator
    timelines: Timeline  # its arrays have a first axis of subjects, as do the next three
    observed_times: jax.Array  # rising, and padded with the last
    doses: tuple[jax.Array, jax.Array]  # the times of the breaks and their amounts, padded likewise
    covariates: dict[str, jax.Array]
    rows: tuple[jax.Array, jax.Array]  # each row's place in `observed_times`
    data: jax.Array
    effects: tuple[str, ...] = eqx.field(static=True)
    labels: tuple[Any, ...] = eqx.field(static=True, repr=False)

    def __init__(
        self,
        vector_field: StateFunction,
        initial_state: PyTree | Callable[[PyTree], PyTree],
        table: Any,
        *,
        effects: str | Sequence[str],
        parameters: Callable[[PyTree], PyTree] | None = None,
        observe: StateFunction | None = None,
        into: str | int | None = None,
        jump: Callable[[jax.Array, PyTree, PyTree, jax.Array], PyTree] | None = None,
        covariates: str | Sequence[str] = (),
        subject: str = "subject",
        time: str = "time",
        value: str | Sequence[str] = "value",
        dose: str = "dose",
        t0: float | None = 0.0,
        breaks: ArrayLike = (),
        events: Event | Sequence[Event] | None = None,
        solver: str | diffrax.AbstractAdaptiveSolver = "auto",
        rtol: ArrayLike | None = None,
        atol: ArrayLike | None = None,
        max_steps: int = DEFAULT_STEPS,
    ):
        self.subject = Subject(
            System(vector_field, initial_state, None, None, None, as_events(events)),
            optional_function(parameters, "parameters"),
            optional_function(observe, "observe"),
            as_jump(into, jump),
        )
        _check_arguments(observe, "observe", "t", "z", "u")
        _check_arguments(jump, "jump", "t", "z", "u", "amount")
        self.integrator = as_integrator(solver, rtol, atol, max_steps)
        self.effects, covariates = as_names(effects, "effects"), as_names(covariates, "covariates")
        is_dosed = self.subject.jump is not None
        if (
            not is_dosed
            and dose not in covariates
            and (dose != "dose" or dose in column_names(table))
        ):
            raise ValueError(
                f"the doses in column {dose!r} need into= or jump= to say where they go; or list "
                "the column in covariates"
            )
        records = read_records(table, subject, time, value, dose if is_dosed else None, covariates)
        self.labels, self.data = tuple(records.labels.tolist()), on_device(records.value)
        self.covariates = jax.tree.map(on_device, records.covariates)
        starts, ends = _starts(records, t0), np.cumsum(np.bincount(records.subject))
        own = np.split(np.lexsort((records.time, records.subject)), ends[:-1])
        slots = np.empty(len(records.time), int)
        times = []
        for rows in own:
            distinct, slots[rows] = np.unique(records.time[rows], return_inverse=True)
            times.append(distinct)
        doses = [
            _doses(records.time[rows], records.dose[rows], as_vector(breaks, "breaks"), start)
            for rows, start in zip(own, starts)
        ]
        self.doses = (
            on_device(_padded([x[0] for x in doses])),
            on_device(_padded([x[1] for x in doses])),
        )
        self.rows = on_device(records.subject), on_device(slots)
        self.observed_times = on_device(_padded(times))
        self.timelines = _stacked_timelines(self.observed_times, starts, self.doses[0])

    @property
    def subjects(self) -> np.ndarray:
        """The subjects' labels, sorted. The first axis of each of the `effects` has this order."""
        return np.array(self.labels)

    def at(self, times: ArrayLike) -> Self:
        """Return the model whose output is (subjects, times, ...), with the same doses."""
        own, count = as_vector(times, "times"), len(self.labels)
        starts = jax.device_get(self.timelines.t0)
        if not own.size:
            raise ValueError("times must hold at least one time, got none")
        if own.min() < starts.max():
            raise ValueError(f"times must not precede t0 = {starts.max()}, got {own.min()}")
        observed = on_device(np.tile(own, (count, 1)))
        return replaced(
            self,
            timelines=_stacked_timelines(observed, starts, self.doses[0]),
            observed_times=observed,
            rows=tuple(map(on_device, np.indices(observed.shape))),
            data=on_device(np.full(observed.shape + self.data.shape[self.rows[0].ndim :], np.nan)),
        )

    def frozen(self, u: PyTree) -> Self:
        own = jax.eval_shape(lambda u: jax.tree.map(lambda x: x[0], self._own(u)), u)
        try:
            model = replaced(self, subject=self.subject.frozen(u | own))
        except KeyError as error:
            raise ValueError(
                f"the model reads {error}, which is not there; a subject has the unknowns "
                f"{list(u)} and the covariates {list(self.covariates)}, or else what parameters "
                "returns"
            ) from error
        wanted = self.data.shape[self.rows[0].ndim :]
        if squeezed(got := jax.eval_shape(_one_prediction, model, u).shape) != squeezed(wanted):
            raise ValueError(
                f"observe must return one number for each column of values, so the shape {wanted}; "
                f"got {got}. An unknown with a row for each subject belongs in effects"
            )
        return model

    def _own(self, u: PyTree) -> dict[str, jax.Array]:
        """The effects and the covariates."""
        if not isinstance(u, dict):
            raise ValueError("the prior of a Population must be a dict, so that effects have names")
        if shared := sorted(u.keys() & self.covariates.keys()):
            raise ValueError(f"covariates and unknowns need distinct names; both have {shared}")
        for name in self.effects:
            if name not in u:
                raise ValueError(f"effects must be among the unknowns {list(u)}, got {name!r}")
            if jnp.shape(u[name])[:1] != (count := len(self.labels),):
                raise ValueError(
                    f"the effect {name!r} needs a first axis of the {count} subjects, got shape "
                    f"{jnp.shape(u[name])}; expand its distribution"
                )
        return {name: u[name] for name in self.effects} | self.covariates

    def parameters(self, u: PyTree) -> PyTree:
        """Return what each subject's functions get as u, along a first axis of subjects."""
        each = jax.vmap(lambda own: self.subject.parameters_at(u | own), axis_size=len(self.labels))
        return each(self._own(u))

    def by_row(self, predictions: jax.Array) -> jax.Array:
        """Arrange predictions at the `observed_times` like the data."""
        return predictions[self.rows].reshape(self.data.shape)

    def prediction_and_status(self, u: PyTree) -> tuple[jax.Array, jax.Array]:
        def one(p: PyTree, timeline: Timeline, times: jax.Array, doses: PyTree) -> PyTree:
            path, status = integrate(self.subject.with_doses(*doses), timeline, self.integrator, p)
            return self.subject.observed(times, path, p), status

        own = self.parameters(u), self.timelines, self.observed_times, self.doses
        predictions, status = jax.vmap(one)(*own)
        return self.by_row(predictions), status.max()

    def grid_for(self, points: PyTree, tolerance: float) -> FrozenGrid | None:
        parameters = vectorised(Population.parameters)(self, points)
        return grid_of(self, jax.device_get(parameters), tolerance, self.is_stiff)

    def on_frozen_grid(self, grid: FrozenGrid | None, u: PyTree) -> FrozenPopulation | None:
        if not self.suits_grids(u):
            return None
        grid = grid or FrozenGrid("rodas4" if self.is_stiff else "tsit5", [])
        return FrozenPopulation(self, Lattice.of(self, grid))

    def suits_grids(self, u: PyTree) -> bool:
        """Say whether a frozen grid can solve these subjects, as it could one of them alone."""
        timelines, doses = jax.device_get((self.timelines, self.doses))
        longest = timelines.legs[0].stops[:, -1].argmax()
        timeline, doses = jax.tree.map(lambda rows: rows[longest], (timelines, doses))
        p = jax.eval_shape(_first_parameters, self, u)
        return on_frozen_grid(self.subject.with_doses(*doses), timeline, None, p, False) is not None

    def may_hide_pulse(self, u: PyTree) -> bool:
        """Say whether the field may have a short pulse that error control would never see."""
        p = jax.eval_shape(_first_parameters, self, u)
        return eqx.filter_eval_shape(_may_hide_pulse, self.subject.system, p)

    def sampler(self) -> Sampler:
        """Return the method that `sample` prefers for a problem with this model."""
        return PopulationSampler()


def _first_parameters(model: Population, u: PyTree) -> PyTree:
    return jax.tree.map(lambda rows: rows[0], model.parameters(u))


def _may_hide_pulse(system: System, p: PyTree) -> bool:
    return Dynamics(system, p).may_hide_pulse()


def _one_prediction(model: Population, u: PyTree) -> jax.Array:
    p = _first_parameters(model, u)
    return model.subject.observed(jnp.zeros(1), model.subject.system.flat_start(p)[None], p)[0]


def _check_arguments(function: Callable[..., Any] | None, name: str, *arguments: str) -> None:
    """These functions take other arguments than those of an `ODE`, which is easily forgotten."""
    if inspect.isfunction(function):
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError:
            raise ValueError(f"{name} must be a function of ({', '.join(arguments)})") from None


def _starts(records: Records, t0: float | None) -> np.ndarray:
    """Each subject's initial time."""
    first = np.full(len(records.labels), np.inf)
    np.minimum.at(first, records.subject, records.time)
    if t0 is None:
        return first
    if first.min() < (start := as_number(t0, "t0")):
        raise ValueError(
            f"times must not precede t0 = {t0}, got {first.min()} in row {records.time.argmin()} "
            "(counting from 0); t0=None starts each subject at its first row"
        )
    return np.full(len(first), start)


def _doses(
    times: np.ndarray, amounts: np.ndarray, breaks: np.ndarray, t0: float
) -> tuple[np.ndarray, np.ndarray]:
    """One subject's distinct times of doses and breaks, from t0 on, and the total at each."""
    slack = _SAME_TIME * epsilon() * max(np.abs(times).max(), abs(t0))
    times = np.concatenate([times[amounts != 0], breaks[breaks > t0], [t0]])
    amounts = np.pad(amounts[amounts != 0], (0, len(times) - int(np.count_nonzero(amounts))))
    order = np.argsort(times)
    firsts = np.flatnonzero(np.diff(times[order], prepend=-np.inf) > slack)
    return times[order][firsts], np.add.reduceat(amounts[order], firsts)


def _padded(rows: list[np.ndarray]) -> np.ndarray:
    places = np.arange(max(map(len, rows)))
    return np.stack([row.take(places, mode="clip") for row in rows])


def _stacked_timelines(times: jax.Array, starts: np.ndarray, breaks: jax.Array) -> Timeline:
    """A repeated break acts once, so padding changes no solution."""
    rows = zip(jax.device_get(times), starts, jax.device_get(breaks))
    timelines = jax.device_get([Timeline(*row, jumps=True) for row in rows])
    return jax.tree.map(lambda *leaves: on_device(np.stack(leaves)), *timelines)
