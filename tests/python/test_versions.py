"""What the build requires, and how other releases of torch and jax are refused."""

import importlib.metadata
import runpy
import tomllib

import pytest

from support import ROOT
from wholeop import _build_info, _versions, engine
from wholeop.engine import releases

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


@pytest.fixture
def install(monkeypatch):
    def install(**versions):
        def version(package):
            if package not in versions:
                raise importlib.metadata.PackageNotFoundError(package)
            return versions[package]

        monkeypatch.setattr(importlib.metadata, "version", version)
        releases.check.cache_clear()

    yield install
    releases.check.cache_clear()


def requirements():
    (settings,) = PROJECT["tool"]["dynamic-metadata"]
    provider = runpy.run_path(ROOT / "cmake/built_against.py")
    return provider["dynamic_metadata"](settings, PROJECT["project"])["dependencies"]


@pytest.mark.parametrize(
    ("torch", "pinned"),
    [("2.13.0+cpu", "2.13.0"), ("2.16.1", "2.16.1"), ("2.14.0a0+5228.nv1", "2.14.0a0")],
)
def test_a_wheel_requires_the_torch_of_its_build(torch, pinned, install):
    install(torch=torch, jaxlib="0.11.2")
    jax = f">=0.11.2,<={_versions.NEWEST_JAX}"
    assert requirements()[:4] == [f"torch=={pinned}", f"jax{jax}", f"jaxlib{jax}", "numpy>=2"]


@pytest.mark.parametrize(
    ("versions", "message"),
    [
        ({"torch": "2.9.1", "jaxlib": "0.10.2"}, "but torch 2.9.1 is installed. Run: pip install"),
        ({"torch": "2.130.0", "jaxlib": "0.10.2"}, "but torch 2.130.0 is installed"),
        ({"torch": "2.13.0", "jaxlib": "0.9.2"}, "but jaxlib 0.9.2 is installed. Run: pip install"),
        ({"torch": "2.13.0"}, "jaxlib, which is not installed"),
    ],
)
def test_the_build_refuses(versions, message, install):
    install(**versions)
    with pytest.raises(SystemExit, match=message):
        requirements()


@pytest.mark.parametrize("start", [engine.from_environment(), engine.mlir_tools])
@pytest.mark.parametrize(
    ("package", "version"), [("jaxlib", "0.10.1"), ("jaxlib", "1.0.0"), ("jax", "0.4.38")]
)
def test_first_use_refuses_another_jax(start, package, version, install):
    install(**dict.fromkeys(["jax", "jaxlib"], _build_info.JAXLIB_VERSION) | {package: version})
    with pytest.raises(ImportError, match=f"but {package} {version} is installed. Run: pip"):
        start()


def test_a_jaxlib_older_than_the_builds_headers_is_refused(install, monkeypatch):
    install(jax=_versions.OLDEST_JAX, jaxlib=_versions.OLDEST_JAX)
    monkeypatch.setattr(_build_info, "JAXLIB_VERSION", _versions.NEWEST_JAX)
    with pytest.raises(ImportError, match=f"needs jaxlib>={_versions.NEWEST_JAX}"):
        releases.check()


def test_an_isolated_build_takes_the_pinned_torch_and_the_oldest_jaxlib():
    pins = (ROOT / "requirements.txt").read_text().split()
    wanted = {
        *(pin for pin in pins if pin.startswith("torch==")),
        f"jaxlib=={_versions.OLDEST_JAX}",
    }
    assert wanted <= set(PROJECT["build-system"]["requires"])


def test_the_page_states_the_range():
    page = (ROOT / "docs/reference/versions.md").read_text()
    assert f"| torch | {_versions.OLDEST_TORCH} to {_versions.NEWEST_TORCH} |" in page
    assert f"| jax and jaxlib | {_versions.OLDEST_JAX} to {_versions.NEWEST_JAX} |" in page
