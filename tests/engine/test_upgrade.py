"""The manual's commands, run by pip over an older install, leave exactly the new code."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from vllm_asym_moe import __version__

ROOT = Path(__file__).parents[2]
BLOCKS = re.findall(r"```bash\n(.*?)```", (ROOT / "docs/install.md").read_text(), re.DOTALL)
PACKAGE = "vllm_asym_moe"
# In `docker build`'s place: run the Dockerfile's RUN lines here, on the context's files.
DOCKER = 'docker() { sed -n "s|/tmp/|${*: -1}/|; s/^RUN //p" | bash -e; }\n'


def documented(words):
    (block,) = [block for block in BLOCKS if words in block]
    return block


def sources(package):
    files = (path for path in package.rglob("*") if path.is_file() and path.suffix != ".pyc")
    return {str(path.relative_to(package)): path.read_bytes() for path in files}


class User:
    """Has a home folder, a Python environment with pip, and a clone."""

    def __init__(self, home):
        self.home, self.clone = home, home / "clone"
        self.clone.mkdir()
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, self.clone)
        subprocess.run([sys.executable, "-m", "venv", home / "env"], check=True)
        self.run("git init --quiet")

    def check_out(self, old_version=None):
        """An old one has a module that has gone since, lacks another, and differs in a third."""
        shutil.rmtree(package := self.clone / PACKAGE, ignore_errors=True)
        shutil.copytree(ROOT / PACKAGE, package, ignore=shutil.ignore_patterns("__pycache__"))
        if old_version:
            (package / "plugin/gone.py").write_text("")
            (package / "cli/tune.py").unlink()
            (package / "__init__.py").write_text(f'__version__ = "{old_version}"\n')
        self.run("git add . && git -c user.name=test -c user.email=test commit --quiet -m code")

    def run(self, script):
        script = DOCKER + script.replace("~/", f"{self.home}/")
        environment = os.environ | {"PATH": f"{self.home}/env/bin:{os.environ['PATH']}"}
        environment.pop("PYTHONPATH", None)
        subprocess.run(["bash", "-ec", script], cwd=self.clone, env=environment, check=True)


def way(name, script, old_version, folder="env/lib/*/site-packages", marks=pytest.mark.release):
    return pytest.param(script, old_version, folder, id=name, marks=marks)


REINSTALL = documented("pip install --force-reinstall --no-deps .")
WHEEL = 'd=$(mktemp -d -p ..); pip wheel --no-deps -w "$d" .; pip install --upgrade "$d"/*.whl'


@pytest.mark.parametrize(
    ("script", "old_version", "folder"),
    [
        way("a folder", documented("--target"), "0.1.0", "asym-moe", marks=()),
        way("a folder, between commits", documented("--target"), __version__, "asym-moe"),
        way("the clone", REINSTALL, __version__),
        way("a git URL", REINSTALL.replace(" .", ' "git+file://$PWD"'), __version__),
        way("Docker", documented("docker build"), "0.1.0"),
        way("Docker, between commits", documented("docker build"), __version__),
        way("--upgrade, a wheel", WHEEL, "0.1.0"),
        way("--upgrade, a git URL", 'pip install --upgrade "git+file://$PWD"', "0.1.0"),
    ],
)
def test_an_upgrade_replaces_the_old_code(tmp_path, script, old_version, folder):
    user = User(tmp_path)
    user.check_out(old_version)
    user.run(script)
    (site,) = tmp_path.glob(folder)
    assert (site / PACKAGE / "plugin/gone.py").exists()

    user.check_out()
    user.run(script)

    assert sources(site / PACKAGE) == sources(ROOT / PACKAGE)
    records = [path.name for path in site.glob(f"{PACKAGE}-*")]
    assert records == [f"{PACKAGE}-{__version__}.dist-info"]
