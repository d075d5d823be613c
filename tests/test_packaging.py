import subprocess
import sys
import zipfile

from hatchling.builders.wheel import WheelBuilder

from elip import __version__, evaluate
from tests.helpers import ROOT, read_json

FROM_THE_WHEEL = """
import pathlib, elip
from elip.reports.pages import _TEMPLATES
from elip.recipes import BUILT_IN, load_recipe
assert pathlib.Path(elip.__file__).parent == pathlib.Path("elip").absolute()
print(*(load_recipe(name).base for name in BUILT_IN), *_TEMPLATES.list_templates())
"""


def test_the_wheel_holds_only_the_package_with_its_recipes_and_templates(tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path / "dist"), versions=["standard"])
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
        assert {name.split("/")[0].split("-")[0] for name in archive.namelist()} == {"elip"}
    assert f"elip-{__version__}-" in wheel
    assert (tmp_path / "elip/py.typed").exists()
    found = subprocess.check_output([sys.executable, "-c", FROM_THE_WHEEL], cwd=tmp_path, text=True).split()
    assert {"fast", "elip_c", "elip_s", "elip_s2", "elip_b", "report.html", "search.html", "chart.svg"} < set(found)


def test_version_is_printed_recorded_and_in_the_changelog(elip, run, scenes, tmp_path):
    assert elip("--version") == f"elip {__version__}\n"
    assert read_json(run / "run.json")["elip_version"] == __version__
    evaluate(scenes[1], tmp_path, model=run, report=False)
    assert read_json(tmp_path / "results.json")["elip_version"] == __version__
    assert f"\n## {__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_importing_the_package_and_asking_for_help_load_no_large_library():
    code = "import sys, elip.cli; elip.cli.main(['--help']); assert not {'torch', 'numpy', 'tyro'} & sys.modules.keys()"
    assert "search" in subprocess.check_output([sys.executable, "-c", code], text=True)
