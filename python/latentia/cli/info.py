"""List the devices, the back ends and the kernels."""

import argparse

from rich.table import Table

import latentia as lt
from latentia.cli.tables import new_console, new_table


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)


def device_id(device: lt.DeviceInfo) -> str:
    return "cpu" if device.backend == "cpu" else f"{device.backend}:{device.index}"


def describe(device: lt.DeviceInfo) -> str:
    if device.backend == "cpu":
        return f"{device.name}, {device.processors} threads"
    return f"{device.name}, sm_{device.compute_capability}, {device.processors} multiprocessors"


def _kernel_table(operator: str) -> Table:
    table = new_table([f"Kernel of {operator}", "Back end", "Runs here", "Summary"])
    table.columns[0].no_wrap = True  # a name is there to be copied
    for kernel in lt.kernels():
        if kernel.operator == operator:
            table.add_row(kernel.name, kernel.backend, "yes" if kernel.available else "no", kernel.summary)
    return table


def run(_: argparse.Namespace) -> int:
    devices = new_table(["Device", "Description"])
    for device in lt.devices():
        devices.add_row(device_id(device), describe(device))
    operators = dict.fromkeys(kernel.operator for kernel in lt.kernels())
    heading = f"Latentia {lt.__version__}, back ends: {', '.join(lt.backends())}"
    new_console().print(heading, devices, *map(_kernel_table, operators))
    return 0
