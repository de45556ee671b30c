"""A real kube-apiserver with role checks, and no controller, Volcano or node behind it."""

import json
import secrets
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.cluster.daemons import daemon, need, output

ETCD = "http://127.0.0.1:2379"


@dataclass(frozen=True)
class Kube:
    folder: Path

    def config(self, user, token=None):
        """The user's kubeconfig file, which is written if a token is given."""
        path = self.folder / f"{user}.json"
        if token:
            server = {
                "server": "https://127.0.0.1:6443",
                "certificate-authority": str(self.folder / "certs" / "apiserver.crt"),
            }
            context = {"cluster": "test", "user": user, "namespace": "clickmill"}
            config = {
                "current-context": "test",
                "clusters": [{"name": "test", "cluster": server}],
                "users": [{"name": user, "user": {"token": token}}],
                "contexts": [{"name": "test", "context": context}],
            }
            path.write_text(json.dumps(config))
        return path

    def command(self, *words, user="admin"):
        cache = f"--cache-dir={self.folder / 'cache'}"
        return ["kubectl", f"--kubeconfig={self.config(user)}", cache, *map(str, words)]

    def ctl(self, *words, user="admin", send=None):
        return output(*self.command(*words, user=user), input=send and json.dumps(send))

    def jobs(self):
        return json.loads(self.ctl("get", "vcjob", "-o", "json"))["items"]


@contextmanager
def api_server(folder):
    need("etcd", "kube-apiserver", "kubectl", "openssl")
    kube, token, key = Kube(folder), secrets.token_hex(16), folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
    kube.config("admin", token)
    output("openssl", "genrsa", "-out", key, 2048)
    etcd = ("etcd", f"--data-dir={folder / 'etcd'}")
    server = (
        *("kube-apiserver", f"--etcd-servers={ETCD}", f"--cert-dir={folder / 'certs'}"),
        *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1"),
        *("--endpoint-reconciler-type=none", "--service-cluster-ip-range=10.96.0.0/24"),
        *("--authorization-mode=RBAC", f"--token-auth-file={folder / 'tokens.csv'}"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
        "--service-account-issuer=https://127.0.0.1",
    )
    with (
        daemon(folder / "etcd.log", *etcd, ready=("etcdctl", "endpoint", "health")),
        daemon(folder / "api.log", *server, ready=kube.command("get", "--raw=/readyz")),
    ):
        yield kube
