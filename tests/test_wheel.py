import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_a_wheel_gives_a_command_that_works_outside_the_checkout(tmp_path, tiny_folder):
    source, site = tmp_path / "source", tmp_path / "site"
    packages = ("jaxserve", "pallas_kernels")
    for package in packages:
        shutil.copytree(ROOT / package, source / package, ignore=shutil.ignore_patterns("__pyc*"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
    subprocess.run([*pip, "--target", site, source], check=True)

    for package in packages:
        assert files_in(site / package) == files_in(source / package)
    result = subprocess.run(
        [site / "bin" / "jaxserve", "generate", tiny_folder, "hi", "--max-tokens", "4"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.strip()


def files_in(folder):
    return {path.relative_to(folder) for path in folder.rglob("*")}
