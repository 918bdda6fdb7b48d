"""The manifests fit their schemas, and what they hold runs as local processes. The images are not tested."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tomllib
import warnings
from contextlib import closing

import pytest
import yaml

from keepline.client import BlockingClient
from keepline.ops.accounts import accounts_config
from keepline.ops.server import find_nats_server
from keepline.ops.stack import claim_port
from keepline.ops.supervisor import Supervisor
from keepline.workers.settings import Settings
from support.deployment import CORE, KEEPLINE, ROOT, fetch, keepline, until, user
from support.gateway import ChatHost
from support.streaming_stand_in import streaming_stand_in

KUBERNETES = "1.33"
DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


@pytest.fixture
def deploy(tmp_path):
    """A copy of deploy/ after its first step."""
    folder = shutil.copytree(ROOT / "deploy", tmp_path / "deploy", ignore=shutil.ignore_patterns(".env"))
    subprocess.run([folder / "make-passwords"], check=True)
    return folder


def passwords(deploy):
    return dict(line.split("=") for line in (deploy / ".env").read_text().splitlines())


def read_yaml(path):
    return yaml.safe_load(path.read_text())


def resources(deploy):
    files = read_yaml(deploy / "kustomization.yaml")["resources"]
    return [document for file in files for document in yaml.safe_load_all((deploy / file).read_text())]


def workloads(deploy):
    return {one["metadata"]["name"]: one for one in resources(deploy) if "template" in one.get("spec", {})}


def validate(resource):
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        import kubernetes_validate

        kubernetes_validate.validate(resource, KUBERNETES, strict=True)


def run_tool(deploy, name, *arguments):
    if not shutil.which(name):
        pytest.skip(f"{name} is not installed")
    # Neither command needs an engine or a cluster, and neither is given one.
    alone = {"PATH": os.environ["PATH"], "HOME": str(deploy), "DOCKER_HOST": f"unix://{deploy}/none"}
    done = subprocess.run([name, *arguments], cwd=deploy, env=alone, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_every_resource_fits_its_schema(deploy):
    for resource in resources(deploy):
        validate(resource)
    misspelt = workloads(deploy)["store"]
    misspelt["spec"]["template"]["spec"]["shareProcessNamespaces"] = True
    with pytest.raises(Exception, match="shareProcessNamespaces"):
        validate(misspelt)


@pytest.mark.slow
def test_kustomize_builds_resources_that_fit_and_find_their_settings(deploy):
    text = run_tool(deploy, "kubectl", "kustomize", ".")
    built = list(yaml.safe_load_all(text))
    for resource in built:
        validate(resource)
    generated = {one["metadata"]["name"] for one in built if one["kind"] in ("ConfigMap", "Secret")}
    wanted = re.findall(r"(?:configMap|secretRef|secretKeyRef):\n(?:.*key: .*\n)?.*name: (.*)", text)
    assert set(wanted) == generated


def test_compose_accepts_its_file(deploy):
    services = json.loads(run_tool(deploy, "docker-compose", "config", "--format", "json"))["services"]
    assert services["assembler"]["environment"]["KEEPLINE_NATS_PASSWORD"] == passwords(deploy)["KEEPLINE_NATS_PASSWORD"]
    assert services["assembler"]["pid"] == services["externalizer"]["pid"]


def test_every_pod_is_confined_probed_limited_and_budgeted(deploy):
    budgets = [one["spec"]["selector"] for one in resources(deploy) if one["kind"] == "PodDisruptionBudget"]
    assert workloads(deploy).keys() == {"nats", "classifier", "store", "gateway"}
    for workload in workloads(deploy).values():
        pod = workload["spec"]["template"]["spec"]
        assert workload["spec"]["selector"] in budgets
        assert workload["spec"]["selector"]["matchLabels"] == workload["spec"]["template"]["metadata"]["labels"]
        assert pod["securityContext"]["runAsNonRoot"]
        assert pod["terminationGracePeriodSeconds"] > Settings().drain_seconds
        assert len(pod["containers"]) == 1 or pod["shareProcessNamespace"]
        for container in pod["containers"]:
            assert {"livenessProbe", "readinessProbe"} <= container.keys()
            assert container["resources"]["limits"]["memory"]


def test_the_image_is_not_root_and_gets_the_whole_package():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    assert re.findall(r"^USER (\d+)", DOCKERFILE, re.MULTILINE) == ["10001"]
    assert json.loads(re.search(r"^ENTRYPOINT (.*)", DOCKERFILE, re.MULTILINE)[1]) == list(
        project["project"]["scripts"]
    )
    copied = set(re.findall(r"^!(.*)", (ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.MULTILINE))
    assert set(project["tool"]["setuptools"]["package-dir"].values()) <= copied


def push_image(deploy, *arguments, fails_at="nothing"):
    """With a stand-in for Docker. Returns the script's exit status, and the arguments of each call of Docker."""
    calls, docker = deploy.parent / "calls", deploy.parent / "docker"
    calls.write_text("")
    docker.write_text(f'#!/bin/sh\necho "$@" >>"{calls}"\n[ "$1" != {fails_at} ]\n')
    docker.chmod(0o700)
    shutil.copy(ROOT / "pyproject.toml", deploy.parent)
    path = {"PATH": f"{deploy.parent}:{os.defpath}"}
    done = subprocess.run([deploy / "push-image", *arguments], env=path, capture_output=True)
    return done.returncode, [line.split() for line in calls.read_text().splitlines()]


def test_the_image_that_is_built_is_the_one_that_is_pushed_and_run(deploy):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    status, (build, push) = push_image(deploy, "registry.example.com:5000/team/")
    built = build[build.index("--tag") + 1]
    assert built.startswith(f"registry.example.com:5000/team/keepline:{version}-")
    assert (status, push) == (0, ["push", built])
    assert (deploy / build[build.index("--file") + 1]).exists() and (deploy / build[-1] / "pyproject.toml").exists()
    (image,) = read_yaml(deploy / "kustomization.yaml")["images"]
    assert f"{image['newName']}:{image['newTag']}" == built
    pods = [one["spec"]["template"]["spec"] for name, one in workloads(deploy).items() if name != "nats"]
    assert {container["image"] for pod in pods for container in pod["containers"]} == {image["name"]}


def test_no_image_is_named_that_was_not_pushed(deploy):
    before = (deploy / "kustomization.yaml").read_text()
    assert [push_image(deploy, *words) for words in ((), ("",), ("a b",), ("a|b",), ("a", "b"))] == [(2, [])] * 5
    assert [push_image(deploy, "example.com", fails_at=step)[0] for step in ("build", "push")] == [1, 1]
    assert (deploy / "kustomization.yaml").read_text() == before


def test_compose_runs_the_image_that_it_builds_and_the_manual_names_no_other(deploy):
    services = read_yaml(deploy / "compose.yaml")["services"]
    server = services.pop("nats")["image"]
    assert {one["image"] for one in services.values()} == {one["image"] for one in services.values() if "build" in one}
    assert server == workloads(deploy)["nats"]["spec"]["template"]["spec"]["containers"][0]["image"]
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    assert "deploy/push-image " in manual and not re.findall(r"docker (?:build|tag|push)|keepline:\d+\.", manual)


def test_passwords_are_private_and_made_once(deploy):
    first = passwords(deploy)
    subprocess.run([deploy / "make-passwords"], check=True)
    assert passwords(deploy) == first
    assert len(set(first.values())) == 5
    assert (deploy / ".env").stat().st_mode & 0o077 == 0
    (deploy / ".env").write_text("AGENT_WRITER_PASSWORD=\n")
    emptied = subprocess.run([deploy / "make-passwords"], capture_output=True, text=True)
    assert emptied.returncode == 1 and "AGENT_WRITER_PASSWORD" in emptied.stderr


def test_an_agent_that_loses_its_account_loses_its_password_and_its_keys(deploy):
    def keys_after(agents, added=""):
        (deploy / "nats/accounts.conf").write_text(accounts_config(agents))
        subprocess.run([deploy / "make-passwords"], check=True)
        text = (deploy / ".env").read_text().strip() + added
        (deploy / ".env").write_text(text + "\n")
        return text.rpartition("KEEPLINE_GATEWAY_KEYS=")[2].split(",")

    before = keys_after(["researcher", "writer", "old-v1.2"], ",writer:nightly=abc,guest:def")
    assert keys_after(["researcher"]) == [
        key for key in before if key.startswith(("gateway:", "researcher:", "guest:"))
    ]
    kept = passwords(deploy)
    assert [name for name in kept if name.startswith("AGENT_")] == ["AGENT_RESEARCHER_PASSWORD"]
    (deploy / "nats/accounts.conf").write_text("")
    assert subprocess.run([deploy / "make-passwords"], capture_output=True).returncode == 1
    assert passwords(deploy) == kept


class Containers:
    """Runs containers as processes. Only addresses and mount points change: each becomes one of this machine."""

    def __init__(self, folder):
        self.folder, self.supervisor = folder, Supervisor()
        self.names, self.hosts, self._ports = [], {}, {}

    def port(self, host, port):
        key = (self.hosts.get(host, host), int(port))
        while key not in self._ports:
            if (free := claim_port()) not in self._ports.values():
                self._ports[key] = free
        return self._ports[key]

    def local(self, host, text, mounts=None):
        def address(match):
            return f"127.0.0.1:{self.port(host if match[1] in ('0.0.0.0', '127.0.0.1') else match[1], match[2])}"

        text = re.sub(r"([\w.-]+):(\d{4})\b", address, text)
        return re.sub("|".join(mounts), lambda match: str(mounts[match[0]]), text) if mounts else text

    def start(self, name, host, command, environment, volumes):
        """`volumes` gives, for each mount point, the name of a volume or the files that are to be there."""
        mounts = {at: self.folder / (one if isinstance(one, str) else f"{name}{at}") for at, one in volumes.items()}
        for at, volume in volumes.items():
            mounts[at].mkdir(parents=True, exist_ok=True)
            for file in [] if isinstance(volume, str) else volume:
                (mounts[at] / file.name).write_text(self.local(host, file.read_text(), mounts))
        program = {"keepline": KEEPLINE, "nats-server": [find_nats_server()]}[command[0]]
        arguments = [self.local(host, word, mounts) for word in command[1:]]
        variables = {key: self.local(host, value, mounts) for key, value in environment.items()}
        self.supervisor.start(name, [*program, *arguments], {**os.environ, **variables}, self.folder / f"{name}.log")
        self.names.append(name)

    def wait(self, condition):
        dead = until(lambda: list(filter(self.supervisor.has_died, self.names)) or condition())
        assert dead is True, (self.folder / f"{dead[0]}.log").read_text()

    def close(self):
        self.supervisor.stop(*(name for name in self.names if not name.startswith("nats")))
        self.supervisor.close()


def converse(url, deploy, text):
    password = passwords(deploy)["AGENT_RESEARCHER_PASSWORD"]
    with BlockingClient.connect(url, user="researcher", password=password, retry_for=120) as client:
        session = client.session("researcher", "run")
        session.publish(user(text), if_seq=session.state().seq)
        return [message["content"] for message in session.assemble(4000).request["messages"]]


@pytest.fixture
def provider(monkeypatch):
    with streaming_stand_in() as running:
        monkeypatch.setenv("KEEPLINE_GATEWAY_UPSTREAM", running.base_url)
        yield running


def assert_gateway_serves(containers, name, deploy):
    keys = dict(entry.split(":") for entry in passwords(deploy)["KEEPLINE_GATEWAY_KEYS"].split(","))
    assert keys.keys() == {"gateway", "researcher", "writer"}
    port = containers.port(name, 8787)
    assert fetch(port, "/v1/models")[0] == 401
    assert ChatHost(f"http://127.0.0.1:{port}", stream=True, Keepline_Key=keys["writer"]).step() == ("Done.", [])
    served = 'keepline_gateway_requests_total{kind="turn",status="200"} 1.0'
    containers.wait(lambda: served in fetch(containers.port(name, 9464), "/metrics")[1])


def status(url, deploy):
    signed_in = {
        "KEEPLINE_NATS_USER": "keepline",
        "KEEPLINE_NATS_PASSWORD": passwords(deploy)["KEEPLINE_NATS_PASSWORD"],
    }
    return json.loads(keepline("status", "--url", url, "--json", "--wait", "3", **signed_in).stdout)


@pytest.mark.slow
def test_what_compose_holds_runs(deploy, tmp_path, provider):
    services, secrets = read_yaml(deploy / "compose.yaml")["services"], passwords(deploy)
    with closing(Containers(tmp_path / "run")) as containers:
        for name in ("nats", *CORE, "gateway"):
            service, volumes = services[name], {}
            for source, target, *_ in (volume.split(":") for volume in service["volumes"]):
                if (deploy / source).is_file():
                    volumes[target.rpartition("/")[0]] = [deploy / source]
                else:
                    volumes[target] = list((deploy / source).iterdir()) if source.startswith("./") else source
            environment = dict(secrets) if service.get("env_file") == ".env" else {}
            for key, value in service.get("environment", {}).items():
                environment[key] = re.sub(r"\$\{(\w+):\?.*\}", lambda match: secrets[match[1]], value)
            command = service["command"] if name == "nats" else ["keepline", *service["command"]]
            containers.start(name, name, command, environment, volumes)
        port, path = re.search(
            r":(\d+)(/.*)", containers.local("nats", services["nats"]["healthcheck"]["test"][-1])
        ).groups()
        containers.wait(lambda: fetch(int(port), path)[0] == 200)
        for name in (*CORE, "gateway"):
            check = [
                sys.executable,
                *(containers.local(name, word) for word in services[name]["healthcheck"]["test"][2:]),
            ]
            containers.wait(lambda name=name: fetch(containers.port(name, 9464), "/readyz")[0] == 200)
            containers.wait(lambda check=check: subprocess.run(check, capture_output=True).returncode == 0)
        url = f"nats://127.0.0.1:{containers.port('nats', services['nats']['ports'][0].rpartition(':')[2])}"
        assert converse(url, deploy, "hello") == ["hello"]
        assert_gateway_serves(containers, "gateway", deploy)


def start_pod(containers, deploy, name, workload):
    """Returns its probes, each as a port and a path."""
    pod, secrets, probes = workload["spec"]["template"]["spec"], passwords(deploy), []
    maps = {one["name"]: one["files"] for one in read_yaml(deploy / "kustomization.yaml")["configMapGenerator"]}
    sources = {one["metadata"]["name"]: f"{name}-claim" for one in workload["spec"].get("volumeClaimTemplates", [])}
    for volume in pod["volumes"]:
        is_map = "configMap" in volume
        sources[volume["name"]] = [deploy / file for file in maps[volume["configMap"]["name"]]] if is_map else name
    for container in pod["containers"]:
        environment = dict(secrets) if "envFrom" in container else {}
        for variable in container["env"]:
            source = variable.get("valueFrom", {})
            if "secretKeyRef" in source:
                value = secrets[source["secretKeyRef"]["key"]]
            elif "fieldRef" in source:
                value = {"metadata.name": name}[source["fieldRef"]["fieldPath"]]
            else:
                value = re.sub(r"\$\((\w+)\)", lambda match, known=environment: known[match[1]], variable["value"])
            environment[variable["name"]] = value
        volumes = {mount["mountPath"]: sources[mount["name"]] for mount in container["volumeMounts"]}
        command = container.get("command", ["keepline"]) + container.get("args", [])
        containers.start(f"{name}-{container['name']}", name, command, environment, volumes)
        ports = {port["name"]: containers.port(name, port["containerPort"]) for port in container["ports"]}
        checks = [container[kind]["httpGet"] for kind in ("startupProbe", "livenessProbe", "readinessProbe")]
        probes += [(ports[check["port"]], check["path"]) for check in checks]
    return probes


@pytest.mark.slow
def test_what_kubernetes_holds_runs_and_survives_the_loss_of_a_server_and_a_store_node(deploy, tmp_path, provider):
    nats = workloads(deploy)["nats"]["spec"]
    with closing(Containers(tmp_path / "run")) as containers:
        containers.hosts = {f"nats-{n}.{nats['serviceName']}": f"nats-{n}" for n in range(nats["replicas"])}
        # The Service picks any server; here it is always the first.
        containers.hosts["nats"] = "nats-0"
        probes = [
            probe
            for name, workload in workloads(deploy).items()
            for number in range(workload["spec"]["replicas"])
            for probe in start_pod(containers, deploy, f"{name}-{number}", workload)
        ]
        containers.wait(lambda: all(fetch(*probe)[0] == 200 for probe in probes))
        url = ",".join(f"nats://127.0.0.1:{containers.port(f'nats-{n}', 4222)}" for n in (1, 2))
        assert converse(url, deploy, "one") == ["one"]
        found = status(url, deploy)
        assert sorted(one["role"] for one in found["workers"]) == sorted(CORE * 2)
        assert {one["replicas"] for one in found["streams"]} == {3}
        assert_gateway_serves(containers, "gateway-0", deploy)

        os.kill(containers.supervisor.pid("nats-2-nats"), signal.SIGKILL)
        containers.supervisor.stop("nats-2-nats", "store-0-externalizer", "store-0-assembler")
        assert converse(url, deploy, "two") == ["one", "two"]
