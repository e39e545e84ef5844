"""What a form adds around cuDNN's launch: copies before and after it, and a loop over the batch.

Each function takes the launcher of the problem within, and returns a launcher for the caller's.
"""

from typing import Any

from convtune.backends.base import Launcher
from convtune.backends.cuda import copies
from convtune.backends.cuda.copies import Copy, Dense
from convtune.backends.cuda.cudnn import space_to_depth, zero_points
from convtune.backends.cuda.cudnn.forms import Form
from convtune.backends.cuda.device import CudaDevice
from convtune.core.problem import ROLES, Problem


def wrapped(device: CudaDevice, problem: Problem, form: Form, execute: Launcher) -> Launcher:
    """If the form has no copies, ``execute`` is all that is needed, and loops over the parts."""
    if not form.reserved(problem):
        return execute
    if form.requantizes(problem):
        execute = _requantized(device, problem, form, execute)
    launch = _repaired(device, problem, form, execute) if form.repairs(problem) else execute
    launch = _staged(device, problem, form, launch)
    if form.parts == 1:
        return launch
    return (_summed_parts if form.sums_parts(problem) else _in_parts)(device, problem, form, launch)


def copy_in(device: CudaDevice, problem: Problem, form: Form, position: int) -> Copy:
    """Return the copy that stages the first operand (0), the second (1), or z (2)."""
    part, given, role = form.part(problem), form.given(problem), ROLES[problem.pass_][position]
    target = Dense.of(given.shapes[position], form.order(problem, role))
    source = Dense.of(part.shapes[position], part.order)
    if form.s2d and role != "y":
        axes = space_to_depth.gather(part, role, target)
    elif role == "w" and part.flip and not given.flip:
        ends = tuple(1 - taps for taps in part.w[2:])
        axes = copies.window(target, source, ends, (-1,) * len(ends))
    else:
        before = tuple(pair[0] for pair in part.padding) if form.padded and role == "x" else ()
        axes = copies.window(target, source, before)
    shift = (zero_points.toggle(part), zero_points.signed(part)) if position == 0 else ()
    return copies.bind(device, part.dtypes[position], axes, True, *shift)


def _copy_out(device: CudaDevice, problem: Problem, form: Form) -> Copy:
    part, given, role = form.part(problem), form.given(problem), ROLES[problem.pass_][2]
    source = Dense.of(given.shapes[2], given.order)
    if form.s2d and role == "w":
        axes = space_to_depth.scatter_filter(part, source)
    else:
        before = tuple(-pair[0] for pair in part.padding) if form.padded and role == "x" else ()
        axes = copies.window(Dense.of(part.shapes[2], part.order), source, before)
    return copies.bind(device, part.dtypes[2], axes, part.aligned)


def _staged(device: CudaDevice, problem: Problem, form: Form, execute: Launcher) -> Launcher:
    staged, has_flag = form.staged(problem), form.repairs(problem)
    first_at, second_at, result_at, z_at, extra_at, _ = form.offsets(problem)
    copy_first, copy_second, copy_z = (
        shape and copy_in(device, problem, form, position)
        for position, shape in enumerate((*staged[:2], staged[3]))
    )
    is_finished_apart = form.sums_parts(problem) or form.requantizes(problem)
    copy_result = staged[2] and not is_finished_apart and _copy_out(device, problem, form)
    correct = staged[4] and not has_flag and zero_points.bind_correct(device, problem)

    def launch(
        first: int, second: int, result: int, bias: int, z: int,
        alpha: float, beta: float, workspace: int, stream: int,
    ) -> None:  # fmt: skip
        if copy_first:
            copy_first(stream, workspace + first_at, first, workspace + extra_at if has_flag else 0)
            first = workspace + first_at
        if correct:
            correct(stream, workspace + extra_at, second)
        if copy_second:
            copy_second(stream, workspace + second_at, second, 0)
            second = workspace + second_at
        if copy_z:
            copy_z(stream, workspace + z_at, z, 0)
            z = workspace + z_at
        written = workspace + result_at if copy_result else result
        execute(first, second, written, bias, z, alpha, beta, workspace, stream)
        if copy_result:
            copy_result(stream, result, written, 0)

    return launch


def _requantized(device: CudaDevice, problem: Problem, form: Form, execute: Launcher) -> Launcher:
    finish, find = device.requantize_kernel(form.part(problem)), form.corrections(problem)
    _, _, sums_at, _, _, reserved = form.offsets(problem)
    has_scales, is_integer = problem.epilogue.scales, problem.is_integer

    def launch(
        x: int, w: int, result: int, bias: int, z: int,
        alpha: float, beta: float, workspace: int, stream: int,
    ) -> None:  # fmt: skip
        execute(x, w, workspace + sums_at, 0, 0, 1.0, 0.0, workspace, stream)
        sums = (workspace + sums_at, 0) if is_integer else (0, workspace + sums_at)
        scales, alpha = (alpha, 1.0) if has_scales else (0, alpha)
        finish(stream, result, *sums, find(w, workspace + reserved), z, bias, scales, alpha, beta)

    return launch


def _repaired(device: CudaDevice, problem: Problem, form: Form, execute: Launcher) -> Launcher:
    given, flag_at = form.given(problem), form.offsets(problem)[4]
    repair = space_to_depth.bind_repair(device, problem, given, form.order(problem, "w"))
    has_scales = given.epilogue.scales

    def launch(
        x: int, w: int, result: int, bias: int, z: int,
        alpha: float, beta: float, workspace: int, stream: int,
    ) -> None:  # fmt: skip
        execute(x, w, result, bias, z, alpha, beta, workspace, stream)
        scales, alpha = (alpha, 1.0) if has_scales else (0, alpha)
        repair(stream, workspace + flag_at, x, w, result, z, bias, scales, alpha, beta)

    return launch


def _in_parts(device: CudaDevice, problem: Problem, form: Form, execute: Launcher) -> Launcher:
    starts = form.starts(problem)

    def launch(
        first: int, second: int, result: int, bias: int, z: int,
        alpha: float, beta: float, workspace: int, stream: int,
    ) -> None:  # fmt: skip
        for first_at, _, at in starts:
            own_first, own_z = first + first_at, z and z + at
            execute(own_first, second, result + at, bias, own_z, alpha, beta, workspace, stream)

    return launch


def _summed_parts(device: CudaDevice, problem: Problem, form: Form, execute: Launcher) -> Launcher:
    """The first part writes the filter's gradient, and each later part is added to it."""
    add, partial_at = device.epilogue_kernel(problem.bare), form.offsets(problem)[2]
    later = form.starts(problem)[1:]

    def launch(x: int, dy: int, dw: int, *rest: Any) -> None:
        execute(x, dy, dw, *rest)
        partial, stream = rest[-2] + partial_at, rest[-1]
        for x_at, dy_at, _ in later:
            execute(x + x_at, dy + dy_at, partial, *rest)
            add(stream, dw, partial, dw, 0, 0, 1.0, 1.0)

    return launch
