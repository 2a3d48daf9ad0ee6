"""Fixtures for every test: a private home, tiny models with random weights, and small images."""

import os

import pytest
from hypothesis import settings as hypothesis_settings

from tests.tiny import paint, write_tiny_models

hypothesis_settings.register_profile("quick", derandomize=True, max_examples=25, deadline=None)
hypothesis_settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the tiny models run, such as cuda")


@pytest.fixture(scope="session", autouse=True)
def _private_home(tmp_path_factory):
    os.environ["DOMAINBRIDGE_HOME"] = str(tmp_path_factory.mktemp("home"))
    os.environ.pop("PREFECT_API_URL", None)


@pytest.fixture
def fresh_home(tmp_path, monkeypatch):
    """A home with nothing cached."""
    monkeypatch.setenv("DOMAINBRIDGE_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, pytestconfig):
    """Settings, as dotted keys, that swap every pretrained model for a tiny random one."""
    return write_tiny_models(tmp_path_factory.mktemp("tiny"), pytestconfig.getoption("device"))


@pytest.fixture(scope="session", name="paint")
def paint_fixture():
    return paint
