"""Check the laws, count the waits and time decoding on a GPU. It needs no network, and installs nothing."""

import argparse
import os
import sys

import torch

from bench.gpu import stand_in


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu", description=__doc__)
    about = f"such as cuda:1, mps or {stand_in.NAME} (default: the accelerator, or the stand-in if there is none)"
    parser.add_argument(
        "--device", default=str(torch.accelerator.current_accelerator(True) or stand_in.NAME), help=about
    )
    parser.add_argument(
        "words", nargs="*", metavar="WORD", help="run only the parts that have one of these in their name"
    )
    arguments = parser.parse_args()
    if (name := arguments.device) == stand_in.NAME:
        os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton
    from bench.gpu import check

    if name == stand_in.NAME:
        sys.exit(not check.on_the_stand_in(arguments.words))
    try:
        device = torch.empty(0, device=name).device
    except (RuntimeError, AssertionError) as error:
        parser.error(f"torch cannot use the device {name!r}: {str(error).splitlines()[0]}")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    sys.exit(not check.on(device, arguments.words))


if __name__ == "__main__":
    main()
