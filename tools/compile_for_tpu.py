"""Compiles a StableHLO module for one chip of a TPU topology. Start it by compile_for_tpu.sh."""

import argparse
import fcntl
import importlib.metadata
import os
import socket
import struct
import sys
import time
from pathlib import Path
from typing import Any

_SIOCGIFFLAGS = 0x8913
_IFF_UP = 1
_IFREQ = struct.Struct("16sH22x")
_BYTECODE_MAGIC = b"ML\xefR"


def is_isolated() -> bool:
    """In a new network namespace every interface is down, even the loopback."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as handle:
        for _, name in socket.if_nameindex():
            reply = fcntl.ioctl(handle, _SIOCGIFFLAGS, _IFREQ.pack(name.encode(), 0))
            if _IFREQ.unpack(reply)[1] & _IFF_UP:
                return False
    return True


def read_module(path: Path) -> Any:
    from jax.interpreters import mlir
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    data = path.read_bytes()
    with mlir.make_ir_context() as context:
        try:
            if data.startswith(_BYTECODE_MAGIC):
                module = stablehlo.deserialize_portable_artifact(context, data)
            else:
                module = ir.Module.parse(data.decode())
        except (ir.MLIRError, ValueError) as error:
            sys.exit(f"{path} is neither StableHLO text nor a portable artifact: {error}")
    if "main" not in ir.SymbolTable(module.operation):
        sys.exit(f"{path} has no function named main")
    return module


def compile_for(topology: str, module: Any) -> None:
    from jax.experimental import topologies
    from jaxlib import xla_client

    device: Any = topologies.get_topology_desc(topology, "tpu").devices[0]
    options = xla_client.CompileOptions()
    # As the engine does on every platform.
    options.env_option_overrides = [("xla_allow_excess_precision", False)]
    start = time.perf_counter()
    executable = device.client.compile(module, xla_client.DeviceList((device,)), options)
    seconds = time.perf_counter() - start
    needs = executable.get_compiled_memory_stats()
    versions = (f"{name} {importlib.metadata.version(name)}" for name in ("jaxlib", "libtpu"))
    print(f"Compiled for one {device.device_kind} chip of {topology} in {seconds:.1f} s; not run")
    print(f"with {' and '.join(versions)}")
    for label, size in (
        ("arguments", needs.argument_size_in_bytes),
        ("results", needs.output_size_in_bytes),
        ("of those, in place", needs.alias_size_in_bytes),
        ("temporaries", needs.temp_size_in_bytes),
        ("code", needs.generated_code_size_in_bytes),
    ):
        print(f"{label:<20}{size:>15,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("module", type=Path, help="StableHLO text, or a portable artifact")
    parser.add_argument("topology", nargs="?", default="v5e:2x2")
    arguments = parser.parse_args()
    # Importing jax imports libtpu, so this comes first.
    if os.environ.get("TPU_SKIP_MDS_QUERY") != "1" or not is_isolated():
        sys.exit(
            "libtpu is only loaded with TPU_SKIP_MDS_QUERY=1 and in an empty network namespace. "
            "Use tools/compile_for_tpu.sh."
        )
    module = read_module(arguments.module)
    try:
        compile_for(arguments.topology, module)
    except RuntimeError as error:
        sys.exit(f"cannot compile {arguments.module} for {arguments.topology}: {error}")


if __name__ == "__main__":
    main()
