"""A real control plane on loopback, and a pod's container started as a kubelet would start it."""

import json
import secrets
import subprocess
from contextlib import ExitStack, contextmanager

import yaml

from tests.deploy import engine
from tests.support.processes import until

NAMESPACE = "restricted"


class Cluster:
    """Has no node, so its pods stay pending."""

    def __init__(self, kubeconfig):
        self._options = f"--kubeconfig={kubeconfig}", f"--namespace={NAMESPACE}"

    def attempt(self, program, *arguments, given=None):
        command = [program, *self._options, *map(str, arguments)]
        return subprocess.run(command, input=given and json.dumps(given), capture_output=True, text=True, timeout=120)

    def run(self, program, *arguments, given=None):
        done = self.attempt(program, *arguments, given=given)
        assert (done.returncode, "PodSecurity" in done.stderr) == (0, False), done.stderr
        return done.stdout

    def get(self, *what):
        found = json.loads(self.run("kubectl", "get", "--output=json", *what))
        return found.get("items", found)

    def rolled_out(self, name):
        """The deployment's pods, once it has only new ones. Each is called ready as it appears."""
        ready = json.dumps({"status": {"phase": "Running", "conditions": [{"type": "Ready", "status": "True"}]}})

        def is_done():
            for pod in self.get("pods", "--field-selector=status.phase=Pending"):
                self.attempt("kubectl", "patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", ready)
            return "successfully" in self.run("kubectl", "rollout", "status", "--watch=false", f"deployment/{name}")

        until(is_done, 120)
        return [pod for pod in self.get("pods") if "deletionTimestamp" not in pod["metadata"]]


@contextmanager
def _background(folder, *command):
    with (folder / f"{command[0]}.log").open("w") as log:
        process = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


@contextmanager
def control_plane(folder):
    """etcd, the API server and the controllers. Their logs are in `folder`."""
    engine.require("etcd", "kube-apiserver", "kube-controller-manager", "kubectl", "helm", "openssl")
    folder.mkdir()
    subprocess.run(["openssl", "genrsa", "-out", folder / "accounts.key", "2048"], check=True)
    (folder / "tokens.csv").write_text(f"{(token := secrets.token_hex())},admin,1,system:masters\n")
    server = {"server": "https://127.0.0.1:6443", "certificate-authority": str(folder / "apiserver.crt")}
    config = {
        "clusters": [{"name": "test", "cluster": server}],
        "users": [{"name": "admin", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
        "current-context": "test",
    }
    (kubeconfig := folder / "kubeconfig").write_text(yaml.safe_dump(config))
    kubeconfig.chmod(0o600)
    cluster = Cluster(kubeconfig)
    with ExitStack() as stack:
        stack.enter_context(_background(folder, "etcd", "--data-dir=etcd"))
        api_flags = (
            "--etcd-servers=http://127.0.0.1:2379 --bind-address=127.0.0.1 --advertise-address=127.0.0.1 --cert-dir=. "
            "--endpoint-reconciler-type=none --token-auth-file=tokens.csv --authorization-mode=RBAC "
            "--service-account-issuer=https://127.0.0.1:6443 --service-account-key-file=accounts.key "
            "--service-account-signing-key-file=accounts.key --service-cluster-ip-range=10.96.0.0/24"
        )
        api = stack.enter_context(_background(folder, "kube-apiserver", *api_flags.split()))
        until(lambda: api.poll() or cluster.attempt("kubectl", "get", "--raw=/readyz").returncode == 0, 120)
        assert api.poll() is None, (folder / "kube-apiserver.log").read_text()[-2000:]
        controllers = "deployment,replicaset,serviceaccount,disruption,garbagecollector"
        flags = "--kubeconfig=kubeconfig", f"--controllers={controllers}", "--leader-elect=false", "--secure-port=0"
        stack.enter_context(_background(folder, "kube-controller-manager", *flags))
        cluster.run("kubectl", "create", "namespace", NAMESPACE)
        levels = (f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn"))
        cluster.run("kubectl", "label", "namespace", NAMESPACE, *levels)
        until(lambda: cluster.get("serviceaccounts"))
        yield cluster


def podman_arguments(pod, image, volumes, secret_values=None):
    """For `podman run`. `volumes` gives a folder for each of the pod's, by name."""
    (container,) = pod["containers"]
    security = pod.get("securityContext", {}) | container["securityContext"]
    assert security["seccompProfile"] == {"type": "RuntimeDefault"}
    options = ["--network=host", "--no-healthcheck", "--image-volume=ignore"]
    if "runAsUser" in security:
        options.append(f"--user={security['runAsUser']}:{security.get('runAsGroup', 0)}")
    options += [f"--group-add={group}" for group in security.get("supplementalGroups", ())]
    options += [f"--cap-drop={name}" for name in security["capabilities"]["drop"]]
    options += ["--read-only"] * security["readOnlyRootFilesystem"]
    options += ["--security-opt=no-new-privileges"] * (not security["allowPrivilegeEscalation"])
    options.append(f"--memory={container['resources']['limits']['memory'].removesuffix('i')}")
    for variable in container.get("env", ()):
        source = variable.get("valueFrom", {}).get("secretKeyRef")
        value = secret_values[source["name"]][source["key"]] if source else variable["value"]
        options.append(f"--env={variable['name']}={value}")
    for mount in container["volumeMounts"]:
        options.append(
            f"--volume={volumes[mount['name']]}:{mount['mountPath']}:{'ro' if mount.get('readOnly') else 'rw'}"
        )
    assert "command" not in container
    return [*options, image, *container["args"]]


def passes(container, probe):
    """Whether one of the container's probes, named by its key, succeeds now."""
    request, ports = container[probe]["httpGet"], {each["name"]: each for each in container.get("ports", ())}
    port = ports[request["port"]]["containerPort"] if isinstance(request["port"], str) else request["port"]
    return engine.status_of(f"http://127.0.0.1:{port}{request['path']}") == 200


def empty_dir(folder):
    folder.mkdir()
    folder.chmod(0o777)
    return folder
