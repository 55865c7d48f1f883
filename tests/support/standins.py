"""Programs that stand in for Slurm, ssh and the container engines, and record their calls."""

import os


class StandIns:
    def __init__(self, folder):
        self.folder = folder / "bin"
        self.folder.mkdir()
        self.path = f"{self.folder}{os.pathsep}/usr/bin{os.pathsep}/bin"

    def add(self, name, body=""):
        """`body` is bash. Each call is one append, so calls side by side do not mix."""
        record = "printf '%s\\n' \"$(printf '%s\\037' \"${@//$'\\n'/ }\")\" >>\"$0.calls\""
        program = self.folder / name
        program.write_text(f"#!/bin/bash\n{record}\n{body}\n")
        program.chmod(0o755)

    def calls(self, name):
        path = self.folder / f"{name}.calls"
        lines = path.read_text(encoding="utf-8").split("\n")[:-1] if path.exists() else []
        return [line.split("\x1f")[:-1] for line in lines]
