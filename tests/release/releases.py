"""Earlier releases, unpacked so that they can be run.

To add one, save its source in sources/, and let team.py use what is new in it:

    git archive COMMIT LICENSE pyproject.toml requirements.txt skyweb jobs pools users templates | xz -9e >COMMIT.tar.xz
"""

import os
import subprocess
import sys
import tarfile
from contextlib import contextmanager
from importlib.metadata import distributions
from pathlib import Path

SOURCES = sorted(Path(__file__).with_name("sources").glob("*.tar.xz"))
SKYWEB = (sys.executable, "-P", "-m", "skyweb")


class Release:
    def __init__(self, source, folder):
        self.code, self.libraries = folder / "code", folder / "libraries"
        with tarfile.open(source) as packed:
            packed.extractall(self.code, filter="data")
        present = {f"{one.name}=={one.version}".lower().replace("_", "-") for one in distributions()}
        if lacking := self._pins() - present:  # Those that today's code has dropped, or pins at another version.
            pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={self.libraries}"]
            subprocess.run([*pip, f"--constraint={self.code / 'requirements.txt'}", *lacking], check=True)

    @contextmanager
    def installed(self, deployment, place=None):
        """Meanwhile, the processes that the deployment starts are this release's. `place` is a link to its code."""
        today = deployment.env
        deployment.env = today | {"PYTHONPATH": os.pathsep.join(map(str, [place or self.code, self.libraries]))}
        try:
            where = [sys.executable, "-P", "-c", "import skyweb; print(skyweb.__file__, end='')"]
            assert (
                Path(subprocess.check_output(where, env=deployment.env, text=True)).resolve().is_relative_to(self.code)
            )
            yield
        finally:
            deployment.env = today

    def _pins(self):
        lines = (self.code / "requirements.txt").read_text().lower().splitlines()
        return {line for line in lines if line and not line.startswith("#")}


def run(deployment, *arguments):
    """`skyweb`, of whichever release is installed. The harness's own command is today's script."""
    command = [*SKYWEB, *map(str, arguments)]
    done = subprocess.run(command, env=deployment.env, cwd=deployment.folder, capture_output=True, text=True)
    assert done.returncode == 0, f"{arguments}\n{done.stdout}\n{done.stderr}"
    return done.stdout
