"""What a user who lacks a package, a library or a driver is told."""

import ctypes
import re
import tomllib
from importlib import metadata
from types import SimpleNamespace

import pytest

from convtune import installation
from tests.support import ROOT, python

EXTRAS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
CU12 = {"cupy-cuda12x": "14.0.1", "nvidia-cudnn-cu12": "9.10.2.21"}
CU13 = {"cupy-cuda13x": "14.0.1", "nvidia-cudnn-cu13": "9.19.0.56"}


@pytest.fixture
def machine(monkeypatch):
    """A function that says which packages are installed, and which CUDA the driver supports."""

    def describe(packages=(), driver=None):
        def version(name):
            if name not in packages:
                raise metadata.PackageNotFoundError(name)
            return packages[name]

        monkeypatch.setattr(metadata, "version", version)
        monkeypatch.setattr(installation, "driver_cuda", lambda: driver)

    describe()
    return describe


def named(requirements):
    return {requirement.split(">")[0].split("<")[0] for requirement in requirements}


@pytest.mark.parametrize("extra", ["cpu", "cu12", "cu13", "gcs", "onnx", "ray", "s3", "torch"])
def test_the_command_names_the_packages_of_the_extra_and_never_convtune(machine, extra):
    start, command = installation.remedy(extra).split(": ")
    assert start == f"install the extra {extra}"
    assert command.startswith('pip install "')
    assert named(command.split('"')[1::2]) == named(EXTRAS[extra])


def test_an_extra_that_pip_takes_for_installed_is_repaired(machine):
    machine({"onnx": "1.17.0"})
    assert "--force-reinstall" in installation.remedy("onnx")


def test_a_checkout_that_was_never_installed(monkeypatch):
    def requires(name):
        raise metadata.PackageNotFoundError(name)

    monkeypatch.setattr(metadata, "requires", requires)
    assert 'pip install ".[ray]" in convtune\'s checkout' in installation.remedy("ray")


@pytest.mark.parametrize(
    ("packages", "driver", "extra"),
    [
        ({}, None, "cu13"),
        ({}, 11, "cu12"),
        ({}, 12, "cu12"),
        ({}, 14, "cu13"),
        ({"nvidia-cudnn-cu12": "9.1.0.70"}, 13, "cu12"),  # as PyTorch brings it
        ({"cupy-cuda13x": "14.0.1"}, 12, "cu13"),
        ({"cupy": "14.0.1"}, 12, "cu12"),
    ],
)
def test_the_cuda_extra_fits_the_packages_or_else_the_driver(machine, packages, driver, extra):
    machine(packages, driver)
    assert installation.cuda_remedy().startswith(f"install the extra {extra}: ")
    assert f'"nvidia-cudnn-{extra}>=9.10"' in installation.cudnn_remedy("9.10")


def test_rival_packages_are_named_before_anything_is_installed_over_them(machine):
    machine(CU12 | CU13)
    assert installation.cuda_remedy().startswith("cupy-cuda12x and cupy-cuda13x install into one")


@pytest.mark.parametrize(
    ("packages", "driver", "advice"),
    [
        (CU12, None, "no driver here: install an NVIDIA driver of release 525 or later"),
        (CU13, None, "no driver here: install an NVIDIA driver of release 580 or later"),
        (CU13, 12, "release 580 or later, or use the extra cu12 in a new environment$"),
        (CU12, 11, "for CUDA 12 and the driver for 11: .* release 525 or later$"),
        (CU12, 13, "nvidia-smi.*CUDA_VISIBLE_DEVICES"),
    ],
)
def test_what_to_do_about_the_driver(machine, packages, driver, advice):
    machine(packages, driver)
    assert re.search(advice, installation.driver_remedy())


@pytest.mark.parametrize(("reported", "major"), [(12080, 12), (13000, 13), (0, None)])
def test_the_drivers_version_is_read(monkeypatch, reported, major):
    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.POINTER(ctypes.c_int))
    def get_version(version):
        version[0] = reported
        return 0

    driver = SimpleNamespace(cuDriverGetVersion=get_version)
    monkeypatch.setattr(ctypes, "CDLL", lambda name: driver)
    assert installation.driver_cuda() == major


def test_without_cupy_only_the_cpu_is_listed_and_a_gpu_says_what_to_install():
    code = """
        sys.modules["cupy"] = None
        print(ct.devices())
        xd = ct.TensorDescriptor((1, 1, 1), "float32")
        try:
            ct.plan_forward(xd, ct.FilterDescriptor((1, 1, 1), "float32"), device="cuda:0")
        except ct.DeviceError as error:
            print(error)
    """
    listed, message = python(code).splitlines()
    assert listed == "['cpu']"
    assert re.search("CuPy cannot be imported .*extra cu1[23]", message)
