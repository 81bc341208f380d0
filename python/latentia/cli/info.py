"""List the devices, the back ends and the kernels."""

import argparse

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


def run(_: argparse.Namespace) -> int:
    devices = new_table(["Device", "Description"])
    for device in lt.devices():
        devices.add_row(device_id(device), describe(device))
    kernels = new_table(["Kernel", "Operator", "Back end", "Runs here", "Summary"])
    for kernel in lt.kernels():
        kernels.add_row(
            kernel.name, kernel.operator, kernel.backend, "yes" if kernel.available else "no", kernel.summary
        )
    new_console().print(f"Latentia {lt.__version__}, back ends: {', '.join(lt.backends())}", devices, kernels)
    return 0
