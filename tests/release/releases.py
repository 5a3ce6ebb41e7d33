"""Earlier releases, unpacked so that they can be run.

To add a release, save its source in sources/, and make team.py use the release's new features:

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
CURRENT_CODE = Path(__file__).parents[2]
SKYWEB = (sys.executable, "-P", "-m", "skyweb")


class Release:
    def __init__(self, source, folder):
        self.code, self.libraries = folder / "code", folder / "libraries"
        with tarfile.open(source) as packed:
            packed.extractall(self.code, filter="data")
        present = {f"{one.name}=={one.version}".lower().replace("_", "-") for one in distributions()}
        if lacking := self._pins() - present:  # Libraries that are no longer installed at the release's version.
            pip = [sys.executable, "-m", "pip", "install", "--quiet", f"--target={self.libraries}"]
            subprocess.run([*pip, f"--constraint={self.code / 'requirements.txt'}", *lacking], check=True)

    def bundle(self):
        """Returns the release's `agent.pyz`."""
        script = "import sys; from skyweb.agent import bundle; sys.stdout.buffer.write(bundle.build())"
        path = os.pathsep.join(map(str, [self.code, self.libraries]))
        return subprocess.check_output([sys.executable, "-P", "-c", script], env=os.environ | {"PYTHONPATH": path})

    @contextmanager
    def installed(self, deployment, place=None):
        """In this context the deployment starts this release's processes, through the symlink `place` if given."""
        current = deployment.env
        deployment.env = current | {"PYTHONPATH": os.pathsep.join(map(str, [place or self.code, self.libraries]))}
        try:
            where = [sys.executable, "-P", "-c", "import skyweb; print(skyweb.__file__, end='')"]
            assert (
                Path(subprocess.check_output(where, env=deployment.env, text=True)).resolve().is_relative_to(self.code)
            )
            yield
        finally:
            deployment.env = current

    def _pins(self):
        lines = (self.code / "requirements.txt").read_text().lower().splitlines()
        return {line for line in lines if line and not line.startswith("#")}


def run(deployment, *arguments):
    """Runs `skyweb` from whichever release is installed. `Deployment.cli` always runs the current script."""
    command = [*SKYWEB, *map(str, arguments)]
    done = subprocess.run(command, env=deployment.env, cwd=deployment.folder, capture_output=True, text=True)
    assert done.returncode == 0, f"{arguments}\n{done.stdout}\n{done.stderr}"
    return done.stdout
