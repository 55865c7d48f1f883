"""Build raytop.pyz: `python .ci/pyz/build.py TARGET`, with any Python that has pip.

No one release of requests runs on every Python that raytop does, so the archive holds the newest
for each of them, under lib/, and start.py picks.
"""

import hashlib
import json
import subprocess
import sys
import tempfile
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
MINOR_VERSIONS = range(6, 16)


def download(minor, folder):
    """The newest pure-Python wheels of requests and what it needs, for Python 3.MINOR."""
    target = Path(folder, str(minor))
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", str(target)]
    command += ["--only-binary=:all:", "--platform=any", "--implementation=py", "--abi=none"]
    command += [f"--python-version=3{minor}", "requests", "urllib3"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
    if done.returncode:
        sys.exit(f"pip found no requests for Python 3.{minor}:\n{done.stdout.decode()}")
    return sorted(target.glob("*.whl"))


def library(wheel):
    """(its folder in the archive, its files), with its licence."""
    folder = "lib/" + "-".join(wheel.name.split("-")[:2])
    with zipfile.ZipFile(str(wheel)) as archive:
        names = [name for name in archive.namelist() if not name.endswith(("/", ".pyi", "RECORD"))]
        files = {f"{folder}/{name}": archive.read(name) for name in names}
    if wheel.name.startswith("certifi"):
        files = {name: data for name, data in files.items() if not name.endswith(".py")}
        files[f"{folder}/certifi/__init__.py"] = (HERE / "authorities.py").read_bytes()
    return folder, files


def contents():
    sources = sorted(ROOT.glob("raytop/**/*.py"))
    files = {f"app/{path.relative_to(ROOT)}": path.read_bytes() for path in sources}
    files["LICENSE"] = (ROOT / "LICENSE").read_bytes()
    folders = {}
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(4) as pool:
        wheels = list(pool.map(lambda minor: download(minor, scratch), MINOR_VERSIONS))
        # Only certifi's data is used, so its newest release serves every Python.
        (certifi,) = (wheel for wheel in wheels[-1] if wheel.name.startswith("certifi"))
        for minor, found in zip(MINOR_VERSIONS, wheels):
            folders[minor] = ["app"]
            for wheel in found:
                folder, more = library(certifi if wheel.name.startswith("certifi") else wheel)
                folders[minor].append(folder)
                files.update(more)
    start = (HERE / "start.py").read_text()
    digest = hashlib.sha256(repr((sorted(files.items()), folders, start)).encode()).hexdigest()
    start = start.replace('BUILD = ""', f'BUILD = "{digest[:16]}"')
    start = start.replace("FOLDERS = []", f"FOLDERS = {json.dumps(list(folders.values()))}")
    return {**files, "__main__.py": start.encode()}


def build(target):
    files = contents()
    partial = target.with_name(target.name + ".partial")
    with partial.open("wb") as file:
        file.write(b"#!/usr/bin/env python3\n")
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in sorted(files.items()):
                entry = zipfile.ZipInfo(name)  # undated, so that equal inputs give equal bytes
                entry.external_attr = 0o644 << 16
                archive.writestr(entry, data, zipfile.ZIP_DEFLATED)
    partial.chmod(0o755)
    partial.replace(target)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    build(Path(sys.argv[1]))
