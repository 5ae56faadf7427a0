"""Runs the benchmarks on a GPU machine that has no network, and has not installed this package.

    python -m benchmarks.offline prepare PHOTOS          # here, with a network
    python -m benchmarks.offline run                     # there: the headline benchmark
    python -m benchmarks.offline run MODULE ...          # there: any other, such as pytest

`prepare` fills the folder .offline, which git ignores, with wheels, two small pretrained models and
some of the photos. Copy it along with the repository. `run` needs only the standard library.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".offline"
WHEELS, PHOTOS = FOLDER / "wheels", FOLDER / "photos"
PRETRAINED = {"tiny": FOLDER / "vit_tiny", "resnet18": FOLDER / "resnet18"}
MOST_BYTES, MOST_PHOTO_BYTES = 55_000_000, 12_000_000
# What a usual PyTorch image holds. The other dependencies travel, with all that they need.
PRESENT = {
    *("torch", "torchvision", "triton", "timm", "safetensors", "numpy", "pillow", "scikit-learn"),
    *("matplotlib", "filelock", "jinja2", "pluggy", "rich", "typer"),
}
FOR_TESTS = ("hypothesis", "pytest-xdist")


def prepare(photos: Path, python_version: str) -> None:
    files = sorted(photos.glob("n*/*"))
    if not files:
        raise SystemExit(f"{photos} has no images in folders named by WordNet id")
    with tempfile.TemporaryDirectory(prefix=FOLDER.name, dir=ROOT) as temporary:
        new = Path(temporary, FOLDER.name)
        _fetch_wheels(new / WHEELS.name, python_version)
        _fetch_models(new)
        _copy_photos(files, new / PHOTOS.name)
        size = sum(file.stat().st_size for file in new.rglob("*") if file.is_file())
        if size > MOST_BYTES:
            raise SystemExit(
                f"it would take {size / 1e6:.0f} MB, of {MOST_BYTES / 1e6:.0f} allowed"
            )
        shutil.rmtree(FOLDER, ignore_errors=True)
        new.rename(FOLDER)
    print(f"{FOLDER} holds {size / 1e6:.1f} MB")


def run(module: str, arguments: list[str]) -> int:
    """The package's own wheel serves only to register its methods: the code is this checkout's."""
    if not WHEELS.is_dir():
        raise SystemExit(f"{FOLDER} is missing: run `python -m benchmarks.offline prepare PHOTOS`")
    with tempfile.TemporaryDirectory() as site:
        _pip("install", "--no-index", "--no-deps", "--target", site, *WHEELS.glob("*.whl"))
        path = os.pathsep.join(map(str, [ROOT, ROOT / "kernels", ROOT / "plugins", site]))
        settings = {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
        return subprocess.call(
            [sys.executable, "-m", module, *arguments], env=os.environ | settings
        )


def _fetch_wheels(folder: Path, python_version: str) -> None:
    needed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    lacking = [requirement for requirement in needed if _project(requirement) not in PRESENT]
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_17", "2014")]
    target = ["--only-binary=:all:", f"--python-version={python_version}", *platforms]
    _pip("download", *target, "--dest", folder, *lacking, *FOR_TESTS)
    _pip("wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    for wheel in folder.iterdir():
        if _project(wheel.name.partition("-")[0]) in PRESENT:
            wheel.unlink()


def _fetch_models(folder: Path) -> None:
    """They are stored in fp16, for its size, and load as fp32 models."""
    import timm
    from timm.models._hub import save_for_hf

    from benchmarks.speed.cases import MODELS

    for name, place in PRETRAINED.items():
        model = timm.create_model(MODELS[name], pretrained=True).half()
        save_for_hf(model, folder / place.name, safe_serialization=True)


def _copy_photos(files: list[Path], folder: Path) -> None:
    """An even spread over the classes."""
    stride = 1 + sum(file.stat().st_size for file in files) // MOST_PHOTO_BYTES
    for file in files[::stride]:
        (folder / file.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, folder / file.parent.name / file.name)


def _project(requirement: str) -> str:
    return re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")


def _pip(*arguments: str | Path) -> None:
    quiet = ["--quiet", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", *arguments, *quiet], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    here, there = commands.add_parser("prepare"), commands.add_parser("run")
    here.add_argument("photos", type=Path, help="a folder for each class, named by WordNet id")
    here.add_argument("--python-version", default="3.12", help="of the other machine")
    there.add_argument("module", nargs="?", default="benchmarks.speed.headline")
    there.add_argument("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.command == "prepare":
        prepare(args.photos, args.python_version)
    else:
        sys.exit(run(args.module, args.arguments))


if __name__ == "__main__":
    main()
