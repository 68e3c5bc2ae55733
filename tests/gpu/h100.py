"""Compiles for H100s with none at hand, and stands in for the engine so that a step of any size
reaches that compiler. Nothing runs, and buffers hold nothing.
"""

import functools
import math
import re
from types import SimpleNamespace
from typing import NamedTuple

import jax  # noqa: F401  (quiets jaxlib's logging)
from jaxlib import xla_client

from support import CUDA_PACKAGES
from wholeop import _native
from wholeop.engine import compiler, meshes, mlir, xla
from wholeop.engine.targets import choice, cuda

# NVIDIA's figures for the H100 SXM, as XLA's GpuTargetConfigProto.
CARD = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132  fpus_per_core: 128  clock_rate_ghz: 1.98
  device_memory_size: 84942979072  memory_bandwidth: 3352320000000  l2_cache_size: 52428800
  threads_per_warp: 32  threads_per_block_limit: 1024  threads_per_core_limit: 2048
  registers_per_block_limit: 65536  registers_per_core_limit: 65536
  shared_memory_per_block: 49152  shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647  block_dim_limit_y: 65535  block_dim_limit_z: 65535
}
"""


class Compiled(NamedTuple):
    module: str
    hlo: str
    """After XLA's optimizations, in the order of its schedule."""
    memory: object
    executable: object

    def calls(self, target):
        return len(re.findall(rf'custom_call_target="{re.escape(target)}"', self.hlo))

    @property
    def peak(self):
        """The bytes on each card."""
        m = self.memory
        new = m.output_size_in_bytes - m.alias_size_in_bytes
        return m.argument_size_in_bytes + new + m.temp_size_in_bytes


@functools.cache
def cards(count):
    if not xla_client.pjrt_plugin_loaded("cuda"):
        library = CUDA_PACKAGES / "jax_plugins/xla_cuda13/xla_cuda_plugin.so"
        xla_client.load_pjrt_plugin_dynamically("cuda", str(library))
        xla_client.initialize_pjrt_plugin("cuda")
    options = {"target_config": CARD, "topology": f"1x1x{count}"}
    topology = xla_client._xla.get_default_c_api_topology("cuda", "", options)
    return topology._make_compile_only_devices()


def compile_module(module, count=1, replicas=1, **more):
    """With the options that the engine would give, and more of XLA's."""
    devices = cards(count)
    options = compiler.options_for(cuda.Cuda(None), devices, replicas)
    more["xla_gpu_cuda_data_dir"] = str(CUDA_PACKAGES / "nvidia/cu13")
    options.env_option_overrides = [*options.env_option_overrides, *more.items()]
    placed = xla_client.DeviceList(tuple(devices))
    executable = devices[0].client.compile(mlir.parse(module), placed, options)
    hlo = executable.hlo_modules()[0].to_string()
    return Compiled(module, hlo, executable.get_compiled_memory_stats(), executable)


class Buffer:
    def is_deleted(self):
        return False


class Engine:
    """Reads give zeros, so each kernel's trial passes."""

    platform, cluster, client_number = "cuda", None, 0
    propagate = staticmethod(meshes.propagate)
    pretty = staticmethod(mlir.pretty)

    def __init__(self, *_):
        self.observers = []
        self.ran, self.uploads = [], []
        self.downloads = 0

    def follow_threads(self):
        return 0

    def provide_devices(self, count):
        assert count <= 8

    def upload(self, data, dtype, shape):
        self.uploads.append((dtype, shape))
        return Buffer()

    def expect(self, size):
        pass

    def download(self, buffer, data):
        self.downloads += 1
        data[:] = bytes(len(data))

    def copy(self, buffer, sharding):
        return Buffer()

    move = copy

    def compile(self, module, results, replicas):
        sharding = results[0][2]
        count = replicas if sharding is None else math.prod(sharding[1])
        options = cuda.Cuda(None).compile_options()
        compiled = functools.cache(lambda: compile_module(module, count, replicas))
        return SimpleNamespace(
            was_stored=False, results=results, options=options, compiled=compiled
        )

    def run(self, program, arguments, results):
        self.ran.append(program)
        results.append([Buffer() for _ in program.results])

    def wait(self):
        pass

    def last(self):
        """Compiles the program that ran last."""
        return self.ran[-1].compiled()


def install():
    """Call it before the device is used."""
    choice.start = lambda *_: None
    xla.Engine = Engine


def engine():
    return _native.with_engine(lambda started: started)
