"""What the manifests and the Compose file say, and that it runs. `make check-deploy` validates them."""

import contextlib
import copy
import json
import re
import sys
import tomllib

import pytest
import yaml

from rollq import Admin
from rollq.worker.settings import WorkerSettings
from tests.deploy.pods import Cluster, of_kind, workloads
from tests.deploy.support import DEPLOY, OVERLAYS, ROLES, code_block, get, login, make_passwords, render
from tests.gateway.engines import Vllm
from tests.gateway.support import Gateway, Run
from tests.support.processes import ROOT, Process
from tests.support.s3 import BUCKET, S3
from tests.support.service import Service, eventually

COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
SETTINGS = tomllib.loads((DEPLOY / "config/rollq.toml").read_text())


@contextlib.contextmanager
def running(manifests, folder, **secrets):
    """Start NATS and the workers all at once, as Kubernetes would, and wait until every probe passes."""
    passwords = make_passwords()
    cluster = Cluster(manifests, {"rollq-passwords": passwords, **secrets}, folder)
    servers, workers = cluster.pods["rollq-nats"], cluster.pods["rollq-worker"]
    with contextlib.ExitStack() as stack:
        for pod in servers + workers:
            stack.callback(pod.start().stop)
        for pod in servers + workers:
            for kind in ("startupProbe", "livenessProbe", "readinessProbe"):
                eventually(lambda pod=pod, kind=kind: pod.probe(kind) == 200, 90)
        cluster.url = f"nats://127.0.0.1:{servers[-1].ports[4222]}"
        cluster.admin = stack.enter_context(Admin(url=cluster.url, timeout=60, **login(passwords, "admin")))
        yield cluster
        for pod in workers:
            assert pod.process.stop() == 0
            assert "error" not in [json.loads(line)["level"] for line in pod.process.lines], (
                pod.process.output
            )
    for pod in servers + workers:
        assert not [password for password in passwords.values() if password in pod.process.output]


def test_the_single_overlay_runs(tmp_path):
    with running(render("overlays/single"), tmp_path) as cluster:
        declared = {config.name: config.max_uses for config in cluster.admin.list_buffers()}
        assert declared == {"train": 1, "tasks": None}
        env = cluster.secrets["rollq-passwords"] | {"ROLLQ_URL": cluster.url}
        with Process([sys.executable, DEPLOY / "smoke.py"], env=env) as smoke:
            assert smoke.wait(90) == 0, smoke.output
        assert "read back 8 items" in smoke.output
        assert len(cluster.admin.list_buffers()) == len(declared)
    assert (tmp_path / "rollq-worker-0/data/rollq.db").exists()
    assert (tmp_path / "rollq-nats-0/data/jetstream").exists()


def test_the_gateways_serve_an_episode_with_the_explorers_role(tmp_path):
    manifests = render("overlays/single") + copy.deepcopy(render("gateway"))
    with (
        running(manifests, tmp_path) as cluster,
        Vllm() as one,
        Vllm() as two,
        contextlib.ExitStack() as stack,
    ):
        passwords, pods = cluster.secrets["rollq-passwords"], cluster.pods["rollq-gateway"]
        run = stack.enter_context(
            Run(stack.enter_context(Service(url=cluster.url, **login(passwords, "admin"))))
        )
        container = pods[0].container
        container["command"][2], container["env"][0]["value"] = run.name, f"{one.url} {two.url}"
        for pod in pods:
            stack.callback(pod.start().stop)
        for pod in pods:
            eventually(lambda pod=pod: pod.probe("readinessProbe") == 200, 90)
        first, second = (Gateway(f"http://127.0.0.1:{pod.ports[8430]}", None) for pod in pods)
        token = passwords["GATEWAY_PASSWORD"]
        taken = first.send("/rollq/episodes", token).json()
        second.chat(taken["key"])
        assert first.send(f"/rollq/episodes/{taken['id']}/finish", token, {"reward": 1}).status == 200
        run.check(run.read(), one.answers + two.answers)
    assert not cluster.admits({"rollq/agent": "true"}, cluster.pods["rollq-nats"][0], 4222)


def test_the_production_overlay_runs_the_examples(tmp_path, postgres):
    # This one is the production overlay and one secret more, so a single run serves for both.
    manifests, s3 = render("overlays/production-s3") + render("examples"), S3(tmp_path / "s3")
    secrets = {
        "rollq-database": {"url": postgres.create_database()},
        "rollq-payloads": {"ROLLQ_PAYLOADS": f"s3://{BUCKET}/run", **s3.credentials()},
    }
    with s3, running(manifests, tmp_path, **secrets) as cluster, contextlib.ExitStack() as stack:
        assert s3.client("run").head("rollq-store")["size"]
        assert len(cluster.pods["rollq-nats"]) == len(cluster.pods["rollq-worker"]) == 3
        jobs = [pod.start() for pod in cluster.pods["explorer"] + cluster.pods["trainer"]]
        for job in jobs:
            stack.callback(job.stop)
        for job in jobs:
            assert job.wait(120) == 0, job.output
        assert "batch 4: mean reward" in jobs[-1].output
        stats = cluster.admin.stats("train")
        assert stats.written == stats.consumed == 64
        for server in cluster.pods["rollq-nats"]:
            # Every server holds a copy of each declared buffer's stream.
            eventually(lambda port=server.ports[8222]: json.loads(get(port, "/jsz")[1])["streams"] == 2)


def test_the_database_in_the_cluster_is_for_workers_only(tmp_path):
    cluster = Cluster(render("overlays/production-postgres"), {}, tmp_path)
    worker, [database] = cluster.pods["rollq-worker"][0], cluster.pods["rollq-postgres"]
    theirs, its = ({one["name"]: one for one in pod.container["env"]} for pod in (worker, database))
    user, host, port = re.match(r"postgresql://(\w+)@(.+):(\d+)/\1$", theirs["ROLLQ_DB"]["value"]).groups()
    assert cluster.address(worker, host, int(port)) == f"127.0.0.1:{database.ports[5432]}"
    assert user == its["POSTGRES_USER"]["value"]
    assert theirs["PGPASSWORD"]["valueFrom"] == its["POSTGRES_PASSWORD"]["valueFrom"]

    open_to_clients = {
        (name, port)
        for name, [pod, *_] in cluster.pods.items()
        for port in pod.ports
        if cluster.admits({"rollq/client": "true"}, pod, port) or cluster.admits({}, pod, port)
    }
    assert open_to_clients == {("rollq-nats", 4222)}
    assert not cluster.admits({}, cluster.pods["rollq-nats"][0], 4222)


@pytest.mark.parametrize("folder", [*OVERLAYS, "examples", "gateway"])
def test_pods_are_bounded_and_hold_no_password(folder):
    manifests = render(folder)
    assert not of_kind(manifests, "Secret")
    assert workloads(manifests)
    for workload in workloads(manifests).values():
        pod = workload["spec"]["template"]["spec"]
        assert pod["enableServiceLinks"] is False
        for container in pod["containers"]:
            assert container["resources"]["requests"].keys() == {"cpu", "memory"}
            assert "memory" in container["resources"]["limits"]
            for variable in container["env"]:
                assert "PASSWORD" not in variable["name"] or "secretKeyRef" in variable["valueFrom"]
    # Users' own pods do get Kubernetes' variables for each Service, which must not look like settings.
    for service in of_kind(manifests, "Service"):
        assert f"{service.replace('-', '_')}_port".removeprefix("rollq_") not in {"port", "http_port"}


@pytest.mark.parametrize("overlay", OVERLAYS)
def test_a_role_for_the_workers_reaches_no_other_pod(overlay):
    manifests = render(overlay) + render("examples")
    pods = {name: one["spec"]["template"]["spec"] for name, one in workloads(manifests).items()}
    account = pods.pop("rollq-worker")["serviceAccountName"]
    assert of_kind(manifests, "ServiceAccount")[account]["metadata"]["namespace"] == "rollq"
    assert account not in {"default", *(pod.get("serviceAccountName") for pod in pods.values())}


def test_compose_passes_on_every_aws_variable_that_the_docs_name():
    named = set(re.findall(r"AWS_[A-Z_]+\b", (ROOT / "docs/payloads.md").read_text()))
    assert "AWS_SESSION_TOKEN" in named
    assert named <= COMPOSE["worker"]["environment"].keys()


def test_the_grace_period_outlasts_the_drain():
    pod = workloads(render("base"))["rollq-worker"]["spec"]["template"]["spec"]
    drain = WorkerSettings.load(**SETTINGS).drain_timeout
    assert pod["terminationGracePeriodSeconds"] >= drain + 15
    assert COMPOSE["worker"]["stop_grace_period"] == f"{pod['terminationGracePeriodSeconds']}s"


def test_compose_and_kubernetes_pin_the_same_images():
    templates = [
        one["spec"]["template"] for one in workloads(render("overlays/production-postgres")).values()
    ]
    images = {template["spec"]["containers"][0]["image"] for template in templates}
    assert images == {service["image"] for service in COMPOSE.values()}
    assert all(re.search(r":\d+\.\d+", image) for image in images)
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert f"rollq:{version}" in images


def test_compose_gives_nats_the_password_of_every_role():
    wanted = set(re.findall(r"password: \$(\w+)", ROLES))
    assert wanted == COMPOSE["nats"]["environment"].keys()
    assert wanted <= make_passwords().keys()
    assert ROLES.count("password:") == len(wanted)


def test_the_build_context_holds_what_the_links_point_to():
    included = set(re.findall(r"^!(.+)", (ROOT / ".dockerignore").read_text(), re.MULTILINE))
    linked = {path.resolve().name for path in (ROOT / "src/rollq").iterdir() if path.is_symlink()}
    assert included == {"pyproject.toml", "README.md", "LICENSE", "src", *linked}


def test_the_docs_declare_a_valid_buffer():
    [config] = WorkerSettings.load(**tomllib.loads(code_block("deploy.md", "toml"))).buffers
    assert (config.name, config.max_uses) == ("replay", None)
