"""The two libraries install without the application, and beside it."""

import email
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile

import pytest

from tests.helpers import ROOT

NEEDS = ["einops", "jax", "jaxtyping", "numpy", "optax"]


def test_it_asks_for_the_versions_that_clvit_does():
    whole, alone = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "standalone")
    )
    needs = {*alone["dependencies"], *alone["optional-dependencies"]["flax"]}
    assert {need for need in needs if "<" not in need} < {*whole["dependencies"]}
    assert alone["requires-python"] == whole["requires-python"]


def wheel_of(folder, out):
    build = [sys.executable, "-m", "build", "--wheel", "--outdir", out, folder]
    subprocess.run(build, check=True)
    return zipfile.ZipFile(next(out.glob("*.whl")))


@pytest.mark.slow
def test_the_wheel_is_light_and_shares_no_file_with_clvits(tmp_path):
    whole, alone = (
        wheel_of(ROOT, tmp_path / "whole"),
        wheel_of(ROOT / "standalone", tmp_path / "alone"),
    )
    assert not {*whole.namelist()} & {*alone.namelist()}
    libraries = {name for name in whole.namelist() if name.startswith(("arcl_jax", "hc2d_jax"))}
    assert libraries == {
        n.partition("/")[2] for n in alone.namelist() if n.startswith("clvit_standalone/")
    }
    (metadata,) = (name for name in alone.namelist() if name.endswith("METADATA"))
    needs = email.message_from_bytes(alone.read(metadata)).get_all("Requires-Dist")
    assert [need.partition(">")[0] for need in needs if "extra" not in need] == NEEDS

    def imported(code):
        program = f"import site, sys; site.addsitedir('site'); {code}"
        run = [sys.executable, "-I", "-c", program]
        return subprocess.check_output(run, cwd=tmp_path, text=True).split()

    alone.extractall(tmp_path / "site")
    file, *modules = imported("import arcl_jax, hc2d_jax; print(arcl_jax.__file__, *sys.modules)")
    assert file == str(tmp_path / "site/clvit_standalone/arcl_jax/__init__.py")
    assert not {"clvit", "flax", "grain", "matplotlib", "PIL", "sklearn"} & {*modules}
    whole.extractall(tmp_path / "site")
    found = imported("import importlib.util; print(importlib.util.find_spec('arcl_jax').origin)")
    assert found == [str(tmp_path / "site/arcl_jax/__init__.py")]


@pytest.mark.slow
def test_an_unpinned_install_on_a_newer_python_works(tmp_path):
    """Python 3.11 stops at the oldest JAX that we claim, so only a newer one meets the newest."""
    python, create = tmp_path / "bin" / "python", ["python3.13", "-m", "venv", "--without-pip"]
    chosen = os.environ | {"PYENV_VERSION": "3.13"}  # pyenv's shims run only a chosen version.
    if not shutil.which(create[0]) or subprocess.run([*create, tmp_path], env=chosen).returncode:
        pytest.skip("needs python3.13")
    install = "install", "--quiet", "--no-compile", f"{ROOT / 'standalone'}[flax]", "pytest"
    subprocess.run([sys.executable, "-m", "pip", "--python", python, *install], check=True)
    shutil.copy(ROOT / "tests/arcl/test_contract.py", tmp_path)
    subprocess.run(
        [python, "-m", "pytest", "-q", "test_contract.py", "-k", "explicit_sharded"],
        cwd=tmp_path,
        env=os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=4"},
        check=True,
    )
