"""Building the Dockerfile without a Docker engine or a registry: buildah, over a debootstrap."""

import os
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

CHECKOUT = Path(__file__).parents[2]
BASE, IMAGE = "localhost/base", "localhost/clickmill"
MIRRORS = ("PIP_INDEX_URL", "UV_DEFAULT_INDEX")


@dataclass(frozen=True)
class Images:
    """A store of images in a folder of its own."""

    folder: Path

    @property
    def options(self):
        places = (f"--root={self.folder / 'root'}", f"--runroot={self.folder / 'run'}")
        return [*places, "--storage-driver=overlay"]

    def buildah(self, *words):
        env = os.environ | {"BUILDAH_ISOLATION": "chroot", "TMPDIR": str(self.folder)}
        done = subprocess.run(
            ["buildah", *self.options, *map(str, words)], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
        return done.stdout.strip()

    def build(self):
        """Returns what the build printed."""
        container = self.buildah("from", "scratch")
        root = Path(self.buildah("mount", container))
        debootstrap = ["debootstrap", "--variant=minbase", "bookworm", root]
        subprocess.run(debootstrap, check=True, stdout=subprocess.DEVNULL)
        # Whatever this machine trusts to reach its packages, the build must trust too.
        own = "usr/local/share/ca-certificates"
        if Path("/", own).is_dir():
            shutil.copytree(Path("/", own), root / own, dirs_exist_ok=True)
        self.buildah("commit", "--rm", container, BASE)
        mirrors = [f"--build-arg={name}={os.environ[name]}" for name in MIRRORS if os.getenv(name)]
        return self.buildah(
            "build", "--pull-never", f"--build-arg=BASE={BASE}", *mirrors, "-t", IMAGE, CHECKOUT
        )

    def remove(self):
        self.buildah("rm", "--all")
        self.buildah("rmi", "--all", "--force")
        subprocess.run(["umount", "--quiet", self.folder / "root" / "overlay"])
        shutil.rmtree(self.folder)
