"""The package as users get it: a wheel or a git URL, in an environment outside the checkout."""

import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from examples.serve import QUESTION
from tests.engine.engine import FIXTURE, ROOT, run_on_cpu_host
from tests.engine.reference import load_reference

UV = os.environ.get("UV") or shutil.which("uv")
pytestmark = pytest.mark.skipif(UV is None, reason="needs uv")


@pytest.fixture(autouse=True)
def no_python_path(monkeypatch):
    """It could put a checkout in front of the installed package."""
    monkeypatch.delenv("PYTHONPATH", raising=False)


def for_release(*values):
    return [pytest.param(value, marks=pytest.mark.release) for value in values]


def run(*command, cwd=None):
    return subprocess.run(command, cwd=cwd, check=True, stdout=subprocess.PIPE, text=True).stdout


def find_python(version):
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))  # its own are off the PATH
    folders = [*pyenv.glob(f"versions/{version}.*/bin"), Path(sys.base_prefix, "bin")]
    path = os.pathsep.join([os.environ["PATH"], *map(str, folders)])
    command = [UV, "python", "find", version]
    found = subprocess.run(command, env=os.environ | {"PATH": path}, capture_output=True, text=True)
    if found.returncode != 0:
        pytest.skip(f"Python {version} is not installed")
    return found.stdout.strip()


def install(requirement, folder, python):
    """Install into a new environment, and return its interpreter."""
    run(UV, "venv", "--python", python, folder)
    python = folder / "bin/python"
    run(UV, "pip", "install", "--python", python, requirement)
    listing = json.loads(run(UV, "pip", "list", "--python", python, "--format", "json"))
    others = {package["name"] for package in listing} - {"vllm-asym-moe"}
    assert len(others) == len(listing) - 1
    assert not [name for name in others if re.search("torch|triton|vllm|compressed|nvidia", name)]
    return python


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run(UV, "build", "--out-dir", folder, ROOT)  # by way of the source distribution
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def git_url():
    if not (ROOT / ".git").exists():
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.fixture(scope="module")
def expected_answer():
    tokenizer = AutoTokenizer.from_pretrained(FIXTURE)
    prompt = torch.tensor([tokenizer.encode(QUESTION)])
    tokens = load_reference(FIXTURE).generate(prompt, max_new_tokens=24, do_sample=False)
    return tokenizer.decode(tokens[0, prompt.shape[1] :], skip_special_tokens=True).split()


def test_wheel_holds_the_typed_package_and_its_licence_and_nothing_else(wheel):
    names = zipfile.ZipFile(wheel).namelist()
    assert "vllm_asym_moe/py.typed" in names
    assert any(name.endswith("licenses/LICENSE") for name in names)
    assert all(re.match(r"vllm_asym_moe(/|-[\d.]+\.dist-info/)", name) for name in names)


@pytest.mark.parametrize("version", ["3.10", *for_release("3.11", "3.12", "3.13", "3.14")])
def test_wheel_installs_on_each_python(version, wheel, tmp_path):
    python = install(wheel, tmp_path / "env", find_python(version))
    run(python, "-m", "compileall", "-q", next(tmp_path.glob("env/lib/*/*/vllm_asym_moe")))
    assert "export-awq" in run(python.with_name("vllm-asym-moe"), "--help")


@pytest.mark.parametrize("source", ["wheel", *for_release("git_url")])
def test_install_serves_from_outside_the_checkout(source, expected_answer, tmp_path, request):
    pytest.importorskip("vllm")
    python = install(request.getfixturevalue(source), tmp_path / "env", sys.executable)
    run(UV, "pip", "install", "--python", python, ROOT / "testing/cpu_host")
    # vLLM comes from behind the new environment, as an image's does with --system-site-packages.
    packages = next(tmp_path.glob("env/lib/*/site-packages"))
    (packages / "vllm.pth").write_text(sysconfig.get_path("purelib"))
    shutil.copy(ROOT / "examples/serve.py", tmp_path)
    shutil.copytree(FIXTURE, tmp_path / "model")

    imported = run(python, "-c", "import vllm_asym_moe as us; print(us.__file__)", cwd=tmp_path)
    assert imported.startswith(str(packages))
    arguments = ["serve.py", "--log", "log", "model", "--enforce-eager", "--dtype", "float32"]
    shown = run_on_cpu_host(arguments, python=python, cwd=tmp_path)
    assert "asym_moe is on" in shown
    assert shown.rpartition("Answer:")[2].split() == expected_answer
    assert "POST /v1/chat/completions" in (tmp_path / "log").read_text()
    assert "POST" not in shown
