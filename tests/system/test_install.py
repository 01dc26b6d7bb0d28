"""Install calibd as users do. Dependencies come from this environment, so nothing is downloaded."""

import os
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from tests.support.daemons import ROOT
from tests.support.servers import find_program

SOURCE_DIRECTORIES = ("alerts", "calibration", "connectors", "daemon", "store")
FORECASTS_CSV = """question,probability,forecast_at,due_at,outcome,resolved_at
rain,0.7,2025-03-05,2025-03-12,yes,2025-03-12
"""


def run_checked(*command, cwd):
    """Run `command` without PYTHONPATH, assert that it succeeds, and return its standard output."""
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    result = subprocess.run(command, cwd=cwd, env=variables, capture_output=True, text=True, timeout=240)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def copy_checkout(destination):
    """Copy the files that git does not ignore. Symlinks stay symlinks, as they do in a clone."""
    for name in run_checked(
        find_program("git"), "ls-files", "-co", "--exclude-standard", cwd=ROOT
    ).splitlines():
        if (ROOT / name).exists() and (ROOT / name).resolve().is_relative_to(ROOT):
            (destination / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, destination / name, follow_symlinks=False)
    return destination


def build_wheel(source):
    """Build the wheel from the sdist, as a release does."""
    run_checked(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return next((source / "dist").glob("*.whl"))


def build_sdist(source):
    run_checked(sys.executable, "-m", "build", "--no-isolation", "--sdist", cwd=source)
    return next((source / "dist").glob("*.tar.gz"))


def create_git_url(source):
    author = ("-c", "user.name=test", "-c", "user.email=test@example.org")
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "copy"]):
        run_checked("git", *author, *arguments, cwd=source)
    return f"git+{source.as_uri()}"


def install_and_check(directory, make_requirement):
    """Install into a new virtual environment, check what was installed, and return the environment's path."""
    source, environment = copy_checkout(directory / "source"), directory / "env"
    requirement = make_requirement(source)
    venv.create(environment)
    python = environment / "bin/python"
    [site_packages] = environment.glob("lib/*/site-packages")
    # A plain path entry, unlike a site directory, does not activate the checkout's editable install.
    (site_packages / "dependencies.pth").write_text(site.getsitepackages()[0])
    options = ("-q", "--no-deps", "--no-build-isolation", "--ignore-installed", "--no-compile")
    run_checked(python, "-m", "pip", "install", *options, requirement, cwd=directory)
    shutil.rmtree(source)

    installed = {path.name for path in site_packages.iterdir() if path.suffix != ".dist-info"}
    assert installed == {"calibd", "dependencies.pth"}
    for name in SOURCE_DIRECTORIES:
        assert list_files(site_packages / "calibd" / name) == list_files(ROOT / name)
    assert "### Miscalibrated" in next(site_packages.glob("calibd/**/runbook.md")).read_text()
    script = "import calibd.daemon; print(calibd.daemon.__file__)"
    assert Path(run_checked(python, "-c", script, cwd=directory)).is_relative_to(site_packages)

    # `python -m` puts the working directory first on sys.path, ahead of the installed package.
    (project := directory / "project").mkdir()
    for name in SOURCE_DIRECTORIES:
        (project / f"{name}.py").write_text(f"raise SystemExit('imported the user module {name}.py')")
    (project / "forecasts.csv").write_text(FORECASTS_CSV)
    output = run_checked(python, "-m", "calibd", "import", "forecasts.csv", "--source=bot", cwd=project)
    assert re.search(r"^forecasts +1 ", output, re.MULTILINE)
    return environment


def list_files(directory):
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return {path for path in paths if "__pycache__" not in path.parts}


@pytest.mark.parametrize("make_requirement", [build_sdist, create_git_url])
def test_source_install_adds_only_calibd_and_ignores_user_modules(tmp_path, make_requirement):
    install_and_check(tmp_path, make_requirement)


def test_wheel_installs_and_its_demo_shows_bias_correction_and_drift(tmp_path):
    environment = install_and_check(tmp_path, build_wheel)
    output = run_checked(
        environment / "bin/calibd", "demo", "--exit", "--listen", "127.0.0.1:0", cwd=tmp_path
    )
    alerts = re.findall(r"ALERT (\w+) fires for (\w+): (\w+), by day (\d+)", output)
    assert alerts[0] == ("ForecastsJumped", "drifting", "warning", "1")
    assert ("Miscalibrated", "drifting", "critical") in [alert[:3] for alert in alerts]
    assert {alert[1] for alert in alerts} == {"drifting"}
    last_month = re.search(r"^ +18 .*", output, re.MULTILINE)[0]
    uncorrected, corrected, drifting = [
        (float(low), float(high)) for low, high in re.findall(r"\((\S+) to (\S+)\)", last_month)
    ]
    assert uncorrected[0] > 0
    assert corrected[0] < 0 < corrected[1]
    assert drifting[1] < 0
    assert not list(tmp_path.glob("*.db"))


def test_make_demo_on_older_python_explains_what_to_install(tmp_path):
    for name in ("Makefile", ".python-version", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.version_info = (3, 14, 0)")
    command = [find_program("make"), "demo", f"PYTHON=env PYTHONPATH=. {sys.executable}"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert (result.returncode, "uv python install 3.15" in result.stderr) == (2, True)
    assert not (tmp_path / ".venv").exists()
