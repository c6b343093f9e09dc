"""Runs the user's program in this interpreter, as ``python`` itself would have."""

from __future__ import annotations

import builtins
import contextlib
import io
import os
import pkgutil
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torchrl_devicefix.cli.closing_line import ClosingLine


class Simulation(NamedTuple):
    gpus: int | None
    gpu_memory: int | None
    late_copies: bool
    no_float64: bool


def run(program: str, arguments: list[str], *, is_module: bool, simulation: Simulation | None, transfers: bool) -> int:
    """Run a script or module and return its exit status. A ``SystemExit`` of its own passes through."""
    if not is_module and not os.path.exists(program):
        print(f"torchrl-devicefix: can't open file {os.path.abspath(program)!r}: no such file", file=sys.stderr)
        return 2
    with contextlib.ExitStack() as stack:
        closing_line = _simulate(simulation, stack) if simulation else None
        if transfers:
            from torchrl_devicefix.diagnostics import count_transfers

            stack.callback(lambda: print(report, file=sys.stderr))
            report = stack.enter_context(count_transfers())
        try:
            _execute(program, arguments, is_module)
            if simulation:
                sys.modules["torch"].sim.synchronize()  # which checks the uploads that nothing has waited for
        except KeyboardInterrupt as interrupt:
            if closing_line:
                closing_line.note_failure(interrupt)
            raise
        except SystemExit as request:
            if request.code and closing_line:
                closing_line.note_failure(request)
            if request.code and request.__context__:  # Hydra prints the error itself and then exits
                _explain(request.__context__)
            raise
        except Exception as error:
            if closing_line:
                from torchrl_devicefix.testing.simulator.cuda.tensors import reword

                closing_line.note_failure(error)
                reword(error)
            _print_traceback(error)
            _explain(error)
            return 1
    return 0


def _simulate(simulation: Simulation, stack: contextlib.ExitStack) -> ClosingLine:
    from torchrl_devicefix.cli.closing_line import ClosingLine

    closing_line = ClosingLine()  # before torch, whose exit handlers then run earlier
    try:
        from torchrl_devicefix.testing import late_copies, no_float64
        from torchrl_devicefix.testing.simulator.registration import pose_at_start

        pose_at_start(simulation.gpus, simulation.gpu_memory)
    except BaseException:
        closing_line.note_failed_set_up()
        raise
    if simulation.late_copies:
        stack.enter_context(late_copies())
    if simulation.no_float64:
        stack.enter_context(no_float64())
    return closing_line


def _execute(program: str, arguments: list[str], is_module: bool) -> None:
    # runpy's public functions would take __main__ away again before atexit handlers and threads are done with it.
    main = sys.modules["__main__"] = ModuleType("__main__")
    # multiprocessing, imported already, made this alias. By it a worker's results name the script's classes.
    sys.modules["__mp_main__"] = main
    vars(main).update(__builtins__=builtins, __annotations__={})
    sys.argv = ["-m" if is_module else program, *arguments]
    run_module_as_main = runpy._run_module_as_main  # type: ignore[attr-defined]
    safe_path = getattr(sys.flags, "safe_path", sys.flags.isolated)
    if not safe_path:
        del sys.path[0]  # the launcher's own folder
    if is_module:
        sys.path[:0] = [] if safe_path else [os.getcwd()]
        run_module_as_main(program)
        return
    path = os.path.join(os.getcwd(), program)
    if pkgutil.get_importer(path) is not None:  # a folder or a zip file with a __main__.py
        sys.path.insert(0, path)
        run_module_as_main("__main__", alter_argv=False)
        return
    sys.path[:0] = [] if safe_path else [os.path.dirname(os.path.realpath(path))]
    vars(main).update(__file__=path, __cached__=None, __loader__=SourceFileLoader("__main__", path))
    with io.open_code(path) as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    exec(code, vars(main))


def _print_traceback(error: Exception) -> None:
    traceback = error.__traceback__
    while traceback and traceback.tb_frame.f_globals is globals():
        traceback = traceback.tb_next
    sys.excepthook(type(error), error.with_traceback(traceback), traceback)


def _explain(error: BaseException) -> None:
    if "torch" not in sys.modules:
        return
    from torchrl_devicefix.diagnostics.mixed_devices import explain_mixed_devices

    if explanation := explain_mixed_devices(error):
        print(f"\n{explanation}", file=sys.stderr)
