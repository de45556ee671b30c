"""Running servers for a test, where nothing else can reach them."""

import ctypes
import os
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress

import psutil

from tests.processes import wait_until

_NAMESPACES = {"net": 0x40000000, "uts": 0x04000000}


def need(*programs):
    missing = [program for program in programs if shutil.which(program) is None]
    assert not missing, f"{', '.join(missing)} not found: run `make test-cluster`"
    assert os.geteuid() == 0, "these tests make namespaces, so they need root"


def output(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{words}: {done.stdout}{done.stderr}"
    return done.stdout.strip()


@contextmanager
def own_network():
    """Move this thread, and all that it starts, to a host that has only a loopback interface."""
    libc = ctypes.CDLL(None, use_errno=True)
    before = [os.open(f"/proc/thread-self/ns/{name}", os.O_RDONLY) for name in _NAMESPACES]
    assert libc.unshare(sum(_NAMESPACES.values())) == 0, os.strerror(ctypes.get_errno())
    try:
        socket.sethostname("localhost")
        output("ip", "link", "set", "lo", "up")
        # With 127.0.0.1 alone, glibc takes the host for one without IPv4 and resolves no name.
        output("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        yield
    finally:
        for descriptor in before:
            assert libc.setns(descriptor, 0) == 0
            os.close(descriptor)


@contextmanager
def daemon(log, *words, ready):
    """Run a server until the block ends. ``ready`` is a command that succeeds once it is up."""
    with open(log, "ab") as file:
        process = psutil.Popen([*map(str, words)], stdout=file, stderr=file, cwd=log.parent)

    def is_up():
        assert process.poll() is None, log.read_text()[-3000:]
        return subprocess.run([*map(str, ready)], capture_output=True).returncode == 0

    try:
        wait_until(is_up, seconds=120, pause=0.3)
        yield process
    finally:
        family = []
        with suppress(psutil.NoSuchProcess):
            family = [process, *process.children(recursive=True)]
            process.terminate()
            psutil.wait_procs([process], timeout=10)
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
