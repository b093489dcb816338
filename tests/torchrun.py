"""Run a module in two processes that talk over loopback only."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def torchrun(module, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    launch = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}", "-m", module]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launch, *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "FDECODE_CHECK_SHAPES": "0"},
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        timeout=300,
    )
