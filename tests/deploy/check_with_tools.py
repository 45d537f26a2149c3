"""`make check-deploy`: the programs that will read deploy/ and the workflow accept them."""

import copy
import json
import secrets
import subprocess

import pytest
import trustme
import yaml

from tests.deploy.pods import of_kind, workloads
from tests.deploy.support import DEPLOY, OVERLAYS, dashboard_queries, make_passwords, render, tool
from tests.support.processes import ROOT, Process, clean_environment, free_port
from tests.support.service import eventually


def run(program, *arguments, **options):
    return subprocess.run([tool(program), *arguments], capture_output=True, text=True, cwd=ROOT, **options)


def succeeds(result):
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def apply(tmp_path_factory):
    """Offers manifests to an API server that has no nodes, and takes every warning for an error."""
    folder, token = tmp_path_factory.mktemp("kubernetes"), secrets.token_hex()
    authority = trustme.CA()
    certificate = authority.issue_cert("127.0.0.1")
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate.cert_chain_pems[0].write_to_path(folder / "server.pem")
    certificate.private_key_pem.write_to_path(folder / "server.key")
    (folder / "tokens.csv").write_text(f"{token},check,1,system:masters\n")
    # An empty file of our own, so that kubectl cannot pick up the developer's cluster.
    (folder / "kubeconfig").touch()
    store, peer, port = f"http://127.0.0.1:{free_port()}", f"http://127.0.0.1:{free_port()}", free_port()
    etcd = {
        "data-dir": folder / "etcd",
        "listen-client-urls": store,
        "advertise-client-urls": store,
        "listen-peer-urls": peer,
        "initial-advertise-peer-urls": peer,
        "initial-cluster": f"default={peer}",
    }
    server = {
        "etcd-servers": store,
        "bind-address": "127.0.0.1",
        "advertise-address": "127.0.0.1",
        "endpoint-reconciler-type": "none",
        "secure-port": port,
        "tls-cert-file": folder / "server.pem",
        "tls-private-key-file": folder / "server.key",
        "token-auth-file": folder / "tokens.csv",
        "authorization-mode": "RBAC",
        "service-account-issuer": "check",
        "service-account-key-file": folder / "server.key",
        "service-account-signing-key-file": folder / "server.key",
        "service-cluster-ip-range": "10.96.0.0/24",
    }
    client = {
        "kubeconfig": folder / "kubeconfig",
        "cache-dir": folder / "cache",
        "server": f"https://127.0.0.1:{port}",
        "certificate-authority": folder / "ca.pem",
        "token": token,
    }

    def flags(options):
        return [f"--{name}={value}" for name, value in options.items()]

    def offer(manifests, dry_run="server"):
        command = "apply", f"--dry-run={dry_run}", "--warnings-as-errors", "--validate=strict", "--filename=-"
        return run("kubectl", *flags(client), *command, input=yaml.safe_dump_all(manifests))

    with Process([tool("etcd"), *flags(etcd)]), Process([tool("kube-apiserver"), *flags(server)]) as api:

        def ready():
            assert api.running, api.output
            return run("kubectl", *flags(client), "get", "--raw=/readyz").returncode == 0

        eventually(ready, 120)
        succeeds(offer(of_kind(render("base"), "Namespace").values(), dry_run="none"))
        yield offer


@pytest.mark.parametrize("folder", [*OVERLAYS, "examples", "gateway"])
def test_the_api_server_accepts(apply, folder):
    manifests = render(folder)
    assert succeeds(apply(manifests)).count("(server dry run)") == len(manifests)


@pytest.mark.parametrize(
    ("change", "objection"),
    [({"securityContext": {}}, 'violate PodSecurity "restricted'), ({"volumen": []}, "unknown field")],
)
def test_the_api_server_would_object(apply, change, objection):
    worker = copy.deepcopy(workloads(render("overlays/single"))["rollq-worker"])
    worker["spec"]["template"]["spec"].update(change)
    result = apply([worker])
    assert result.returncode != 0
    assert objection in result.stderr


def test_compose_accepts_its_file_but_only_with_passwords(tmp_path):
    def config(passwords):
        (tmp_path / "env").write_text("".join(f"{name}={value}\n" for name, value in passwords.items()))
        env = {name: value for name, value in clean_environment().items() if name not in passwords}
        files = f"--file={DEPLOY / 'compose.yaml'}", f"--env-file={tmp_path / 'env'}"
        return run("docker-compose", *files, "--profile=smoke", "config", "--format=json", env=env)

    passwords = make_passwords()
    services = json.loads(succeeds(config(passwords)))["services"]
    assert services["worker"]["deploy"]["replicas"] == 2
    assert services["worker"]["build"]["context"] == str(ROOT)
    published = [
        (port["host_ip"], port["target"]) for one in services.values() for port in one.get("ports", ())
    ]
    assert published == [("127.0.0.1", 4222)]
    assert "NATS_ADMIN_PASSWORD is missing" in config(passwords | {"NATS_ADMIN_PASSWORD": ""}).stderr


def test_compose_mounts_a_payload_folder_at_its_own_path(tmp_path):
    files = [f"--file={DEPLOY / name}" for name in ("compose.yaml", "compose.payloads.yaml")]
    env = clean_environment(ROLLQ_PAYLOADS=str(tmp_path), **make_passwords())
    worker = json.loads(succeeds(run("docker-compose", *files, "config", "--format=json", env=env)))[
        "services"
    ]["worker"]
    assert worker["environment"]["ROLLQ_PAYLOADS"] == str(tmp_path)
    assert (str(tmp_path), str(tmp_path)) in [(one["source"], one["target"]) for one in worker["volumes"]]


def test_compose_adds_a_gateway_on_loopback():
    files = [f"--file={DEPLOY / name}" for name in ("compose.yaml", "compose.gateway.yaml")]
    env = clean_environment(EXPERIMENT="sums-1", ENGINES="http://a:1 http://b:2", **make_passwords())
    services = json.loads(succeeds(run("docker-compose", *files, "config", "--format=json", env=env)))[
        "services"
    ]
    assert services["gateway"]["command"][:2] == ["gateway", "sums-1"]
    assert services["gateway"]["image"] == services["worker"]["image"]
    assert [(port["host_ip"], port["target"]) for port in services["gateway"]["ports"]] == [
        ("127.0.0.1", 8430)
    ]


def test_the_alerts_fire_when_they_should():
    succeeds(run("promtool", "test", "rules", "tests/deploy/alerts.test.yaml"))


def test_the_dashboards_queries_parse(tmp_path):
    queries = [query.replace("$__rate_interval", "1m") for query in dashboard_queries()]
    rules = [{"record": f"query{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "rules.yaml").write_text(yaml.safe_dump({"groups": [{"name": "dashboard", "rules": rules}]}))
    assert f"{len(queries)} rules found" in succeeds(
        run("promtool", "check", "rules", tmp_path / "rules.yaml")
    )


def test_actionlint_accepts_the_workflow():
    succeeds(run("actionlint", *(ROOT / ".github/workflows").iterdir()))
