"""Choosing the platform. Stand-ins take the place of plugins, so no test touches an accelerator."""

import ctypes
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import warnings
from types import SimpleNamespace

import jax
import pytest
from jax._src import cloud_tpu_init, xla_bridge
from jaxlib import xla_client

import wholeop
from support import ROOT, run_python
from wholeop import engine
from wholeop.engine import xla
from wholeop.engine.targets import choice, generic, hardware


def cpu_client(**_):
    return xla_client.make_cpu_client(num_devices=1)


def refuse(**_):
    raise RuntimeError("No visible devices")


def install(name, factory=cpu_client):
    xla_bridge.register_backend_factory(name, factory)


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch, tmp_path):
    """JAX as it is with no plugin installed, whatever this machine has."""
    monkeypatch.setattr(hardware, "_ROOT", tmp_path / "machine")
    for name in ("PJRT_DEVICE", "CUDA_VISIBLE_DEVICES"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(xla_bridge, "_plugins_registered", True)
    monkeypatch.setattr(xla_bridge, "_backends", {})
    monkeypatch.setattr(xla_bridge, "_backend_factories", {})
    monkeypatch.setattr(cloud_tpu_init, "get_tpu_library_path", lambda: None)
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [])
    install("tpu", lambda: pytest.fail("the TPU was started without its library"))


@pytest.fixture
def chosen(monkeypatch):
    """Gives the platform that an engine would get with these variables."""
    monkeypatch.setattr(xla, "Engine", lambda platform, *_: SimpleNamespace(platform=platform.name))
    monkeypatch.setenv("WHOLEOP_KEEP_FREED_MEMORY", "0")

    def start(**environment):
        for name, value in environment.items():
            monkeypatch.setenv(name, str(value))
        return engine.from_environment()().platform

    return start


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, "cpu"),
        ({"PJRT_DEVICE": " "}, "cpu"),
        ({"PJRT_DEVICE": "CPU"}, "cpu"),
        ({"PJRT_DEVICE": "CUDA"}, "cuda"),
        ({"PJRT_DEVICE": "Gpu"}, "cuda"),
        ({"PJRT_DEVICE": "TPU"}, "tpu"),
        ({"PJRT_DEVICE": "acme"}, "acme"),
        ({"WHOLEOP_PLATFORM": "rocm"}, "rocm"),
        ({"WHOLEOP_PLATFORM": "Generic"}, "generic"),
        ({"WHOLEOP_PLATFORM": "cpu", "PJRT_DEVICE": "abacus"}, "cpu"),
        ({"WHOLEOP_PLATFORM": "", "PJRT_DEVICE": "cuda"}, "cuda"),
    ],
    ids=str,
)
def test_the_variables(environment, expected, chosen, monkeypatch):
    monkeypatch.setattr(cloud_tpu_init, "get_tpu_library_path", lambda: "stand-in")
    for name in ("rocm", "cuda", "tpu", "ACME"):
        install(name)
    assert chosen(**environment) == expected


CARDS = {"dev/nvidia0": "", "dev/nvidia1": "", "dev/nvidiactl": ""}
PCI = "sys/bus/pci/devices/0000:00:04.0"


@pytest.fixture
def machine(monkeypatch):
    def describe(files, *plugins):
        for name, text in files.items():
            (hardware._ROOT / name).parent.mkdir(parents=True, exist_ok=True)
            (hardware._ROOT / name).write_text(text)
        for name in plugins:
            install(name)
        found = [SimpleNamespace(value=f"jax_plugins.{name}") for name in plugins if name != "tpu"]
        monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: found)
        if "tpu" in plugins:
            monkeypatch.setattr(cloud_tpu_init, "get_tpu_library_path", lambda: "stand-in")
            monkeypatch.setitem(sys.modules, "libtpu", SimpleNamespace(__spec__=object()))

    return describe


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("files", "plugin", "environment", "expected"),
    [
        (CARDS, "cuda", {}, "cuda"),
        (CARDS, "cuda", {"CUDA_VISIBLE_DEVICES": "1"}, "cuda"),
        (CARDS, "cuda", {"CUDA_VISIBLE_DEVICES": ""}, "cpu"),
        (CARDS, "cuda", {"CUDA_VISIBLE_DEVICES": "-1"}, "cpu"),
        (CARDS, "cuda", {"PJRT_DEVICE": "CPU"}, "cpu"),
        ({"dev/nvidiactl": ""}, "cuda", {}, "cpu"),
        ({"dev/kfd": ""}, "rocm", {}, "rocm"),
        ({f"{PCI}/vendor": "0x1ae0\n", f"{PCI}/device": "0x0063\n"}, "tpu", {}, "tpu"),
        ({f"{PCI}/vendor": "0x1ae0\n", f"{PCI}/device": "0x0042\n"}, "tpu", {}, "cpu"),
        ({}, "acme", {}, "acme"),
    ],
)
def test_the_default_is_the_accelerator_whose_plugin_is_installed(
    files, plugin, environment, expected, machine, chosen
):
    machine(files, plugin)
    assert chosen(**environment) == expected


def test_a_gpu_without_its_plugin_is_pointed_out(machine, chosen):
    machine(CARDS)
    with pytest.warns(UserWarning, match=r'has an NVIDIA GPU.*pip install "wholeop\[cuda\]"'):
        assert chosen() == "cpu"
    with warnings.catch_warnings(action="error"):
        assert chosen(PJRT_DEVICE="CPU") == "cpu"


def test_a_default_that_cannot_start_is_an_error(machine, chosen):
    machine(CARDS, "cuda")
    install("cuda", refuse)
    with pytest.raises(ValueError, match=r"set it to CPU.*cannot start 'cuda': No visible"):
        chosen()


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, {"preallocate": False, "memory_fraction": 0.95, "visible_devices": None}),
        ({"XLA_PYTHON_CLIENT_PREALLOCATE": "true"}, {"preallocate": True}),
        ({"XLA_CLIENT_MEM_FRACTION": "0.5"}, {"memory_fraction": 0.5}),
        ({"LOCAL_WORLD_SIZE": 2, "LOCAL_RANK": 1}, {"visible_devices": [1]}),
    ],
    ids=str,
)
def test_what_the_cuda_client_takes(environment, expected, machine, chosen):
    given = {}
    machine(CARDS, "cuda")
    install("cuda", lambda options: given.update(options) or cpu_client())
    chosen(**environment)
    assert {name: given.get(name) for name in expected} == expected


def test_a_script_may_set_pjrt_device_after_the_import(monkeypatch):
    start = engine.from_environment()
    monkeypatch.setenv("PJRT_DEVICE", "TPU")
    with pytest.raises(ValueError, match="PJRT_DEVICE: cannot start 'TPU'"):
        start()


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("CUDA", r'not installed. Run: pip install "wholeop\[cuda\]"'),
        ("GPU", rf'"jax\[cuda12\]=={jax.__version__}"'),
        ("TPU", rf'not installed. Run: pip install "jax\[tpu\]=={jax.__version__}"'),
        ("abacus", "Give one of CPU, CUDA, TPU, ACME, or the path"),
    ],
)
def test_a_missing_plugin(value, message, chosen):
    install("acme")
    with pytest.raises(ValueError, match=f"^PJRT_DEVICE: cannot start '{value}': .*{message}"):
        chosen(PJRT_DEVICE=value)


def test_a_plugin_that_did_not_load(chosen, monkeypatch):
    plugin = SimpleNamespace(value="jax_plugins.xla_cuda13")
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: [plugin])
    with pytest.raises(ValueError, match="xla_cuda13 is installed, but did not load"):
        chosen(PJRT_DEVICE="CUDA")


@pytest.mark.parametrize(
    ("factory", "message"), [(refuse, "No visible devices"), (lambda **_: None, "finds no device")]
)
def test_a_plugin_with_no_device(factory, message, chosen):
    install("cuda", factory)
    with pytest.raises(ValueError, match=f"cannot start 'CUDA': .*{message}"):
        chosen(PJRT_DEVICE="CUDA")


def test_the_users_jax_shares_the_client():
    install("cuda")
    assert choice.start(
        "PJRT_DEVICE", "CUDA", generic.Settings()
    ).client is xla_bridge._init_backend("cuda")
    install("rocm", refuse)
    xla_bridge._backends["rocm"] = theirs = cpu_client()
    assert choice.start("PJRT_DEVICE", "ROCM", generic.Settings()).client is theirs


def build(path, source):
    command = [os.environ.get("CXX", "c++"), "-shared", "-fPIC", "-x", "c++", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


# The size of the table, its extensions, and the same again before the major and minor versions.
FROM_THE_FUTURE = """
struct { long size; void* more; long version_size; void* version_more; int major, minor;
         void* functions[256]; } api = {sizeof(api), nullptr, 24, nullptr, 99, 999, {}};
extern "C" void* GetPjrtApi() { return &api; }
"""
NULL_TABLE = 'extern "C" void* GetPjrtApi() { return nullptr; }'


def cut_short(path):
    build(path, NULL_TABLE)
    os.truncate(path, 1000)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "Plugin.so does not exist"),
        (lambda path: path.mkdir(), "Plugin.so is not a file"),
        (lambda path: path.write_text("text" * 40), "cannot be loaded as a shared library"),
        (cut_short, "is cut short"),
        (lambda path: build(path, "int other;"), "exports no GetPjrtApi"),
        (lambda path: build(path, NULL_TABLE), "returned a null pointer"),
        (lambda path: build(path, FROM_THE_FUTURE), r"major version \(99\)"),
    ],
)
def test_a_bad_path(make, message, chosen, tmp_path):
    make(tmp_path / "Plugin.so")
    # Each use of the device tries again.
    for _ in range(2):
        with pytest.raises(ValueError, match=f"^PJRT_DEVICE: cannot start .*{message}"):
            chosen(PJRT_DEVICE=tmp_path / "Plugin.so")


def test_a_plugin_by_path_is_never_taken_for_our_cpu(chosen, monkeypatch, tmp_path):
    build(tmp_path / "cpu.so", FROM_THE_FUTURE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(xla_client, "initialize_pjrt_plugin", lambda _: None)
    monkeypatch.setattr(xla_client, "make_c_api_client", lambda _: cpu_client())
    assert chosen(PJRT_DEVICE="cpu.so") == "plugin"


def test_a_plugin_by_path_takes_no_handlers():
    handler = ctypes.CFUNCTYPE(None)(lambda: None)
    with pytest.raises(ValueError, match="cannot be handed a kernel"):
        wholeop.register_kernel("composite.gelu", handler, platform="plugin")


STAND_IN = """
from jax._src import xla_bridge
from jaxlib import xla_client

def initialize():
    xla_bridge.register_backend_factory("acme", xla_client.make_cpu_client)
    xla_bridge.register_backend_factory("other", lambda: exit("another backend was started"))
"""
TRAIN = """
import copy, json, torch, wholeop
from torch import nn
model = nn.Sequential(nn.Linear(8, 8), nn.GELU(), nn.LayerNorm(8), nn.Linear(8, 1))
x, weights = torch.randn(4, 8), []
for device in ("cpu", "wholeop"):
    trained = copy.deepcopy(model).to(device)
    trained(x.to(device)).square().mean().backward()
    torch.optim.SGD(trained.parameters(), 0.1).step()
    weights.append([parameter.cpu() for parameter in trained.parameters()])
torch.testing.assert_close(*weights)
total = trained(x.to(device)).sum()
(total * torch.arange(2.0**45, device=device).sin().sort().values[0]).backward()
try:
    torch.optim.SGD(trained.parameters(), 0.1).step()
except torch.OutOfMemoryError:
    weights[1] = [parameter.cpu() for parameter in trained.parameters()]
else:
    exit("the step was not refused")
torch.testing.assert_close(*weights)
import jax
metrics = wholeop.metrics()
print(json.dumps([
    metrics.kernels, metrics.declined["gelu"], jax.config.jax_platforms,
    jax._src.xla_bridge.backends_are_initialized(),
]))
"""


def test_another_platform_trains_without_our_kernels_or_the_users_jax(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins" / "acme.py").write_text(STAND_IN)
    result = run_python("-c", TRAIN, cwd=tmp_path, PJRT_DEVICE="ACME", JAX_PLATFORMS="cpu")
    assert result.returncode == 0, result.stderr
    reason = "the kernel is for the platform cpu, not acme"
    assert json.loads(result.stdout) == [{}, reason, "cpu", False]


def test_the_tpu_tool_stops_without_a_namespace(tmp_path):
    (tmp_path / "unshare").write_text("#!/bin/sh\nexit 1\n")
    (tmp_path / "unshare").chmod(0o755)
    (tmp_path / "step.mlir").touch()
    result = subprocess.run(
        [ROOT / "tools/compile_for_tpu.sh", "--venv", tmp_path / "venv", tmp_path / "step.mlir"],
        env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": "false"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert result.returncode == 2
    assert "only loaded with no network" in result.stderr
    assert not (tmp_path / "venv").exists()


# It makes an environment whose python is itself, and otherwise only says how it was called.
PYTHON_STAND_IN = """#!/bin/sh
if [ "$2" = venv ]; then mkdir -p "$3/bin" && cp "$0" "$3/bin/python"; exit; fi
echo "isolated=$ISOLATED skip=$TPU_SKIP_MDS_QUERY $*"
"""
UNSHARE_STAND_IN = """#!/bin/sh
[ "$1" = -n ] || exit 1
while [ "${1#-}" != "$1" ]; do shift; done
ISOLATED=yes exec "$@"
"""


def test_the_tpu_tool_installs_the_pinned_jax_once_and_starts_it_isolated(tmp_path):
    for name, text in {"unshare": UNSHARE_STAND_IN, "stand-in": PYTHON_STAND_IN}.items():
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    (tmp_path / "step.mlir").touch()

    def calls():
        return subprocess.check_output(
            [
                ROOT / "tools/compile_for_tpu.sh",
                "--venv",
                tmp_path / "venv",
                tmp_path / "step.mlir",
            ],
            env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}", "PYTHON": "stand-in"},
            text=True,
        ).splitlines()

    installing, compiling = calls()
    (pin,) = re.findall(r"^jax==(.*)", (ROOT / "requirements.txt").read_text(), re.MULTILINE)
    assert installing.endswith(f" jax[tpu]=={pin}")
    assert compiling.startswith(f"isolated=yes skip=1 -I {ROOT}/tools/compile_for_tpu.py")
    assert calls() == [compiling]


def test_the_tpu_tool_refuses_to_start_by_itself(tmp_path):
    # Without site-packages, it could load nothing even if it went on.
    result = run_python("-S", ROOT / "tools/compile_for_tpu.py", tmp_path, TPU_SKIP_MDS_QUERY="")
    assert "Use tools/compile_for_tpu.sh" in result.stderr
