"""The ``torchrl-devicefix`` command."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

import torchrl_devicefix
from torchrl_devicefix.cli.launch import Simulation, run
from torchrl_devicefix.cli.report import system_report
from torchrl_devicefix.swap.effects import report_at_exit
from torchrl_devicefix.testing.simulator import MOST_GPUS
from torchrl_devicefix.testing.simulator.sizes import parse_size

_TAKE_A_VALUE = ("--gpus", "--gpu-memory")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="torchrl-devicefix", description="Run torchrl with its device fixes.")
    parser.add_argument("--version", action="version", version=torchrl_devicefix.__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("status", help="print versions, devices and the state of each fix")
    runner = commands.add_parser(
        "run",
        help="run an unedited script with the fixes",
        usage="%(prog)s [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script or a module as python would. Everything after its name is passed on to it.",
        allow_abbrev=False,
    )
    runner.add_argument("--sim", action="store_true", help="run on a simulated device that poses as CUDA")
    runner.add_argument("--gpus", type=int, metavar="N", help="with --sim: pose as N GPUs (default: 1)")
    runner.add_argument("--gpu-memory", metavar="SIZE", help="with --sim: the size of each GPU (default: 24GB)")
    runner.add_argument("--late-copies", action="store_true", help="with --sim: hold downloads back until a wait")
    runner.add_argument("--no-float64", action="store_true", help="with --sim: refuse float64 on the device")
    runner.add_argument("--transfers", action="store_true", help="end with a table of copies and waits by line")
    runner.add_argument("--report", action="store_true", help="end with the fixes that have changed the results")

    own, program = _split(list(sys.argv[1:] if argv is None else argv))
    options = parser.parse_args(own)
    if options.command == "status":
        print(system_report())
        return 0
    is_module = program[:1] == ["-m"]
    if is_module:
        del program[0]
    if options.report and program:
        report_at_exit()
    if not program:
        runner.error("name a script, or a module after -m")
    try:
        gpu_memory = None if options.gpu_memory is None else parse_size(options.gpu_memory)
    except ValueError as error:
        runner.error(f"--gpu-memory: {error}")
    if not options.sim and (options.gpus is not None or gpu_memory or options.late_copies or options.no_float64):
        runner.error("--gpus, --gpu-memory, --late-copies and --no-float64 need --sim")
    if options.gpus is not None and not 1 <= options.gpus <= MOST_GPUS:
        runner.error(f"--gpus takes a number from 1 to {MOST_GPUS}")
    simulation = Simulation(options.gpus, gpu_memory, options.late_copies, options.no_float64) if options.sim else None
    return run(program[0], program[1:], is_module=is_module, simulation=simulation, transfers=options.transfers)


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Cut the line where the user's program starts. argparse would swallow some of its arguments, such as ``--``."""
    if argv[:1] == ["run"]:
        for index, word in enumerate(argv[1:], start=1):
            if word == "--":
                return argv[:index], argv[index + 1 :]
            if word.startswith("-m"):
                return argv[:index], ["-m", *filter(None, [word[2:]]), *argv[index + 1 :]]
            if not word.startswith("-") and argv[index - 1] not in _TAKE_A_VALUE:
                return argv[:index], argv[index:]
    return argv, []
