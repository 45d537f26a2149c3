"""Runs the pods of rendered manifests as processes on loopback.

Commands, variables and files are the manifests' own. Only places change: a mount becomes a folder, a port a
free one, and a Service's name the address of a pod behind it, provided that the network policies let it in.
"""

import functools
import os
import re
import subprocess
import sys
from pathlib import Path

from rollq.worker.local_nats import find_nats_server
from tests.deploy.support import get
from tests.support.processes import Process, free_port

_WORKLOADS = ("Deployment", "StatefulSet", "Job")
_ADDRESS = r"(?P<host>rollq-[\w.-]+):(?P<port>\d+)"


def of_kind(manifests, *kinds):
    return {one["metadata"]["name"]: one for one in manifests if one["kind"] in kinds}


def workloads(manifests):
    return of_kind(manifests, *_WORKLOADS)


@functools.cache
def _knows_sync_interval():
    version = subprocess.check_output([find_nats_server(), "--version"], text=True)
    return "v2.9." not in version


class Pod:
    def __init__(self, cluster, workload, index):
        self.name, self.index = f"{workload['metadata']['name']}-{index}", index
        self.workload = workload
        self.labels = workload["spec"]["template"]["metadata"]["labels"]
        self._cluster = cluster
        self._spec = workload["spec"]["template"]["spec"]
        [self.container] = self._spec["containers"]
        self._numbers = {port["name"]: port["containerPort"] for port in self.container.get("ports", ())}
        self.ports = {number: free_port() for number in self._numbers.values()}
        self.mounts = {
            mount["mountPath"]: cluster.folder / self.name / mount["name"]
            for mount in self.container["volumeMounts"]
        }

    def matches(self, labels):
        return labels.items() <= self.labels.items()

    def number(self, port):
        return self._numbers.get(port, port)

    def probe(self, kind):
        request = self.container[kind]["httpGet"]
        assert self.process.running, self.process.output
        return get(self.ports[self.number(request["port"])], request["path"])[0]

    def _localise(self, text):
        def replace(match):
            if match["host"]:
                return self._cluster.address(self, match["host"], int(match["port"]))
            return str(places[match[0]])

        places = {"0.0.0.0": "127.0.0.1", **self.mounts, **{str(k): v for k, v in self.ports.items()}}
        return re.sub(rf"{_ADDRESS}|(?<![\w.])({'|'.join(map(re.escape, places))})\b", replace, text)

    def _environment(self):
        env = {}
        for source in self.container.get("envFrom", ()):
            env |= self._cluster.secrets[source["secretRef"]["name"]]
        if self.workload["spec"].get("completionMode") == "Indexed":
            env["JOB_COMPLETION_INDEX"] = str(self.index)
        for variable in self.container["env"]:
            match variable:
                case {"valueFrom": {"secretKeyRef": {"name": secret, "key": key}}}:
                    value = self._cluster.secrets[secret][key]
                case {"valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}}:
                    value = self.name
                case _:
                    # As in Kubernetes, only earlier variables can be referred to.
                    value = re.sub(
                        r"\$\((\w+)\)", lambda name: env[name[1]], self._localise(variable["value"])
                    )
            env[variable["name"]] = value
        return env

    def _mount(self):
        maps = {one["name"]: one["configMap"]["name"] for one in self._spec["volumes"] if "configMap" in one}
        for folder in self.mounts.values():
            folder.mkdir(parents=True, exist_ok=True)
            if folder.name in maps:
                for name, text in of_kind(self._cluster.manifests, "ConfigMap")[maps[folder.name]][
                    "data"
                ].items():
                    if not _knows_sync_interval():
                        text = re.sub(r"sync_interval: \w+", "", text)
                    (folder / name).write_text(self._localise(text))

    def start(self):
        self._mount()
        programs = [Path(find_nats_server()).parent, os.defpath]
        env = self._environment() | {"PATH": os.pathsep.join(map(str, programs))}
        program, *arguments = self.container["command"]
        program = Path(sys.executable).with_name(program) if program in ("python", "rollq") else program
        command = [program, *map(self._localise, arguments)]
        self.process = Process(command, env=env, cwd=self._cluster.folder).start()
        return self.process


class Cluster:
    def __init__(self, manifests, secrets, folder):
        self.manifests, self.secrets, self.folder = manifests, secrets, folder
        scalers = of_kind(manifests, "HorizontalPodAutoscaler").values()
        scaled = {one["spec"]["scaleTargetRef"]["name"]: one["spec"]["minReplicas"] for one in scalers}
        self.pods = {}
        for name, workload in workloads(manifests).items():
            count = (
                scaled.get(name) or workload["spec"].get("replicas") or workload["spec"].get("parallelism", 1)
            )
            self.pods[name] = [Pod(self, workload, index) for index in range(count)]

    def address(self, source, host, port):
        """Where `source` gets to when it connects to a Service, or to one pod of a headless Service."""
        pod_name, _, service_name = host.rpartition(".")
        service = of_kind(self.manifests, "Service")[service_name]["spec"]
        behind = [pod for pods in self.pods.values() for pod in pods if pod.matches(service["selector"])]
        if pod_name:
            [target] = [pod for pod in behind if pod.name == pod_name]
            assert target.workload["spec"]["serviceName"] == service_name
        else:
            target = behind[source.index % len(behind)]
            [port] = [target.number(one["targetPort"]) for one in service["ports"] if one["port"] == port]
        assert self.admits(source.labels, target, port), f"{source.name} may not reach {host}:{port}"
        return f"127.0.0.1:{target.ports[port]}"

    def admits(self, labels, target, port):
        """Whether the network policies let in a pod of the same namespace that has these labels."""
        policies = [one["spec"] for one in of_kind(self.manifests, "NetworkPolicy").values()]
        applying = [policy for policy in policies if target.matches(policy["podSelector"]["matchLabels"])]
        return not applying or any(
            not peer.get("namespaceSelector") and peer["podSelector"]["matchLabels"].items() <= labels.items()
            for policy in applying
            for rule in policy["ingress"]
            if "ports" not in rule or port in [target.number(one["port"]) for one in rule["ports"]]
            for peer in rule["from"]
        )
