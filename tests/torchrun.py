"""Run a module in two processes that talk over loopback only."""

import os
import socket
import subprocess
import sys
from pathlib import Path


def torchrun(module, *arguments):
    launch = "torch.distributed.run --nproc-per-node=2 --master-addr=127.0.0.1 --master-port={port}"
    return _launched(launch, module, *arguments)


def accelerate_launch(module):
    launch = "accelerate.commands.launch --multi_gpu --num_processes=2 --mixed_precision=bf16"
    return _launched(launch + " --main_process_ip=127.0.0.1 --main_process_port={port}", module)


def _launched(launch, module, *arguments):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    return subprocess.run(
        [sys.executable, "-m", *launch.format(port=port).split(), "-m", module, *map(str, arguments)],
        env=os.environ | {"GLOO_SOCKET_IFNAME": loopback, "FDECODE_CHECK_SHAPES": "0"},
        cwd=Path(__file__).parent.parent,
        capture_output=True,
        text=True,
        timeout=300,
    )
