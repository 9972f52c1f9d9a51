"""`rfkern check`: is each back end right on this machine, and how fast?"""

import argparse

import torch

from ..features.check import Finding, check_backends

_ROW = "{:<16}{:<9}{:<10}{:>8}{:>18}{:>18}{:>12}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "The error is against a float64 reference, as a share of what rounding allows. "
        "The exit status is 1 if a back end fails."
    )


def run(arguments: argparse.Namespace) -> int:
    gpus = map(torch.cuda.get_device_name, range(torch.cuda.device_count()))
    print(", ".join([f"torch {torch.__version__}", f"{torch.get_num_threads()} threads", *gpus]))
    print(_ROW.format("back end", "device", "result", "error", "Euler GB/s", "with noise", "copy"))
    failed = False
    for finding in check_backends():
        print(_line(finding).rstrip(), flush=True)
        failed |= finding.failure is not None
    return int(failed)


def _line(finding: Finding) -> str:
    name = f"{finding.backend:<16}{finding.device:<9}"
    if finding.absent:
        return f"{name}absent: {finding.absent}"
    if finding.failure:
        return f"{name}FAILED: {finding.failure}"
    rates = ["", "", ""]
    if finding.euler_rate and finding.noise_rate and (copy := finding.copy_rate):
        steps = finding.euler_rate, finding.noise_rate
        rates = [
            *(f"{rate / 1e9:,.0f} ({rate / copy:.0%})" for rate in steps),
            f"{copy / 1e9:,.0f}",
        ]
    return _ROW.format(finding.backend, finding.device, "ok", f"{finding.error:.2f}", *rates)
