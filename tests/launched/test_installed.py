"""The package works away from its checkout."""

import json
import shutil
import subprocess
import sys
import sysconfig
import venv

import pytest

from tests.launched.harness import DEVICE, ROOT, environment, steps_of


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_template_trains_from_an_installed_copy(tmp_path, source):
    if source == "wheel":
        run(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
        [package] = tmp_path.glob("*.whl")
    elif shutil.which("git") and (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("this is not a git checkout")

    # A new environment that borrows this one's libraries, but not its link to the checkout.
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    [site] = (tmp_path / "env").glob("lib/python*/site-packages")
    (site / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    run(python, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed", package)
    assert run(python, "-c", "import dsbatch; print(dsbatch.__file__)", cwd=tmp_path).startswith(str(site))

    if source == "git":  # The same files, by another way.
        assert "resnet18-mnist" in run(tmp_path / "env/bin/dsbatch", "templates", cwd=tmp_path)
        return
    command = [tmp_path / "env/bin/dsbatch", "train", "--config", "resnet18-mnist", "--gpus", 2]
    command += ["--device", DEVICE, "--set", "dsbatch.dataset=mnist-5k", "--set", "dsbatch.max_steps=2"]
    variables = {name: value for name, value in environment(2, forks=False).items() if name != "PYTHONPATH"}
    assert "Done: 2 steps" in run(*command, cwd=tmp_path, env=variables)
    assert len(steps_of(tmp_path / "runs/resnet18-mnist")) == 2

    command = [tmp_path / "env/bin/dsbatch", "gpu-check", "--small", "--device", DEVICE, "--json"]
    report = json.loads(run(*command, "--only", "cost at 10 ms", cwd=tmp_path, env=variables))
    assert [check["status"] for check in report["checks"]] == ["measured"]
