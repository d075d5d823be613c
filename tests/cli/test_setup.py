"""How launch.sh chooses Python and keeps .venv, with stand-in interpreters that install nothing."""

import shutil
import sys

import pytest

from tests.helpers import ROOT, finish, start

INTERPRETER = """#!/bin/sh
case "$1 $2" in
  "-m venv")
    rm -rf "$4"; mkdir -p "$4/bin" "$4/lib/python{major}.{minor}/site-packages"
    cp "$0" "$4/bin/python"; cp "$0" "$4/bin/pip" ;;
  "-m pip") echo "Python {major}.{minor} runs: $*" ;;
  *) exec {real} -c "import sys; sys.version_info = ({major}, {minor}); $2" ;;
esac
"""


@pytest.fixture
def setup(tmp_path):
    """Runs `launch.sh setup` on a machine with the named interpreters."""
    script = shutil.copy(ROOT / "launch.sh", tmp_path)
    (tmp_path / "pyproject.toml").touch()
    (tools := tmp_path / "tools").mkdir()
    for name in ("bash", "dirname", "cmp", "cp", "rm", "mkdir"):
        (tools / name).symlink_to(shutil.which(name))

    def call(interpreters, fails=False, **variables):
        for name, minor in interpreters.items():
            (tools / name).write_text(INTERPRETER.format(major=3, minor=minor, real=sys.executable))
            (tools / name).chmod(0o755)
        return finish(start(script, "setup", **{"PATH": tools, "PYTHON": None} | variables), fails)

    return call


def test_an_older_python3_gives_way_and_a_second_setup_does_nothing(setup):
    assert "Python 3.15 runs: -m pip install" in setup({"python3": 11, "python3.15": 15})
    assert setup({}) == ""


def test_a_venv_of_another_version_is_rebuilt_with_its_extras_but_only_if_there_is_a_python(setup, tmp_path):
    setup({"python3": 15})
    venv = tmp_path / ".venv"
    (venv / "lib/python3.15").rename(venv / "lib/python3.11")
    (extra := venv / "lib/python3.11/site-packages/faiss_gpu-1.dist-info").mkdir()
    assert "needs Python 3.15 or newer" in setup({"python3": 14}, fails=True)
    assert extra.exists()
    printed = setup({"python3.15": 15})
    assert all(text in printed for text in ("Rebuilding", "[faiss-gpu]", "pyproject.toml:dev"))
    assert not extra.exists()


def test_a_named_python_is_the_only_one_tried_and_replaces_the_venvs(setup):
    assert "(tried: mine)" in setup({"python3": 15, "mine": 12}, fails=True, PYTHON="mine")
    setup({})
    assert "Python 3.16 runs" in setup({"mine": 16}, PYTHON="mine")
