import base64
import json
import os
import re
import subprocess
from importlib.metadata import version
from uuid import uuid4

import pytest
import yaml

from tests.support.cluster import api_server
from tests.support.engines.servers import VLLM_ON_A_CPU, llama_server_program, running, vllm_python
from tests.support.gateway import attached, free_port, run_cli
from tests.support.parts import ROOT, SMOL, gguf

pytestmark = pytest.mark.slow

CHART = ROOT / "deploy" / "helm" / "tokenport"
EXAMPLE = ["-f", CHART.with_name("example-values.yaml")]
PARSE_VLLM_FLAGS = """
from vllm.entrypoints.launchers.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
flags = make_arg_parser(FlexibleArgumentParser()).parse_args()
print(flags.model_tag, *flags.served_model_name, flags.max_model_len, flags.max_num_seqs)
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with api_server(tmp_path_factory.mktemp("cluster")) as cluster:
        for kind in ("ServiceMonitor", "PrometheusRule"):
            cluster.run("kubectl", "create", "-f-", given=any_shape_of(kind))
        cluster.run("kubectl", "wait", "--for=condition=established", "crd", "--all")
        yield cluster


def any_shape_of(kind):
    """In place of the Prometheus Operator's own definition."""
    group, plural = "monitoring.coreos.com", f"{kind.lower()}s"
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {"group": group, "scope": "Namespaced", "names": {"kind": kind, "plural": plural}}
    spec["versions"] = [{"name": "v1", "served": True, "storage": True, "schema": schema}]
    head = {"apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition"}
    return {**head, "metadata": {"name": f"{plural}.{group}"}, "spec": spec}


class Release:
    def __init__(self, cluster):
        self.cluster, self.namespace = cluster, f"test-{uuid4().hex[:8]}"
        cluster.run("kubectl", "create", "namespace", self.namespace)
        label = "pod-security.kubernetes.io/enforce=restricted"
        cluster.run("kubectl", "label", "namespace", self.namespace, label)

    def helm(self, *arguments, given=None):
        return self.cluster.run("helm", "-n", self.namespace, *arguments, given=given)

    def get(self, *what):
        return self.cluster.get(self.namespace, *what)

    def template(self, name="my-tokenport"):
        return self.get("deployment", name)["spec"]["template"]

    def container(self, *name):
        return self.template(*name)["spec"]["containers"][0]

    def admits(self, template):
        pod = {
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": {"name": "a"},
            "spec": template["spec"],
        }
        create = ["kubectl", "-n", self.namespace, "create", "--dry-run=server", "-f-"]
        return self.cluster.attempt(*create, given=pod).returncode == 0

    def checked_config(self, folder):
        """What a pod would read, once `tokenport check` has passed it with the pod's keys."""
        text = self.get("configmap", "my-tokenport")["data"]["config.yaml"]
        (folder / "config.yaml").write_text(text)
        variables = {}
        for entry in self.container()["env"]:
            if source := entry.get("valueFrom", {}).get("secretKeyRef"):
                stored = self.get("secret", source["name"])["data"][source["key"]]
                variables[entry["name"]] = base64.b64decode(stored).decode()
        result = run_cli("check", folder / "config.yaml", env={**os.environ, **variables})
        assert result.returncode == 0, result.stderr
        assert not any(secret in text for secret in variables.values())
        return yaml.safe_load(text)


@pytest.fixture
def release(cluster):
    return Release(cluster)


@pytest.fixture(scope="module")
def example(cluster):
    release = Release(cluster)
    secrets = ["gateway-secrets", "--from-literal=team-a=sk-a", "--from-literal=admin=sk-b"]
    cluster.run("kubectl", "-n", release.namespace, "create", "secret", "generic", *secrets)
    release.helm("install", "my", CHART, *EXAMPLE)
    return release


def test_install_upgrade_and_rollback_replace_the_pods_just_when_config_or_keys_change(
    release, tmp_path
):
    def upgrade(**values):
        release.helm("upgrade", "my", CHART, "-f-", given=values)
        return release.template()["metadata"]["annotations"]["checksum/config"]

    assert "no apiKeys" in release.helm("install", "my", CHART)
    assert list(release.checked_config(tmp_path)["models"]) == ["smol"]
    assert release.container()["image"] == f"tokenport:{version('tokenport')}-engines"
    installed = release.template()
    awkward = 'sk-#"${x}: \\'
    checksums = [
        upgrade(),
        upgrade(replicaCount=3),
        upgrade(config={"limits": {"max_body_bytes": 100_000_000}}),
        upgrade(apiKeys=[{"name": "a", "value": "sk-one"}]),
        upgrade(apiKeys=[{"name": "a", "value": awkward}]),
    ]
    assert (checksums[0] == checksums[1], len(set(checksums))) == (True, 4)
    assert release.checked_config(tmp_path)["api_keys"][0]["name"] == "a"
    release.helm("rollback", "my", 4)
    assert release.checked_config(tmp_path)["limits"] == {"max_body_bytes": 100_000_000}
    release.helm("rollback", "my", 1)
    assert release.template() == installed


def test_every_pod_meets_the_restricted_standard_and_each_service_selects_its_own(example):
    templates = [each["spec"]["template"] for each in example.get("deployments")["items"]]
    assert [example.admits(each) for each in templates] == [True] * 3
    for service in example.get("services")["items"]:
        selector = service["spec"]["selector"].items()
        selected = [each for each in templates if selector <= each["metadata"]["labels"].items()]
        assert selected == [example.template(service["metadata"]["name"])]
    del templates[0]["spec"]["securityContext"]
    assert not example.admits(templates[0])


def test_engines_become_discovered_replicas_of_their_model(example, tmp_path):
    config = example.checked_config(tmp_path)
    assert example.container()["image"].endswith(f":{version('tokenport')}")
    for replica, name in zip(config["models"]["smol"]["replicas"], ("cpu", "gpu"), strict=True):
        assert example.get("service", f"my-tokenport-{name}")["spec"]["clusterIP"] == "None"
        url = f"http://my-tokenport-{name}.{example.namespace}.svc:8000"
        assert (replica["url"], replica["discover"]) == (url, "dns")
    assert example.container("my-tokenport-gpu")["resources"]["limits"] == {"nvidia.com/gpu": "1"}
    assert example.template()["spec"]["terminationGracePeriodSeconds"] > sum(
        config["shutdown"].values()
    )


def test_the_optional_objects_are_installed_whole(example):
    kinds = "hpa,pdb,networkpolicy,servicemonitor"
    assert len(example.get(kinds)["items"]) == 1 + 3 + 2 + 1
    rules = yaml.safe_load((CHART / "monitoring" / "alerts.yaml").read_text())
    assert example.get("prometheusrule", "my-tokenport")["spec"] == rules
    dashboard = example.get("configmap", "my-tokenport-dashboard")["data"]["tokenport.json"]
    assert json.loads(dashboard)["title"] == "Tokenport"


def test_the_real_llama_server_runs_with_the_charts_arguments(example):
    port = free_port()
    here = {"/models/smol-f32.gguf": gguf(SMOL), "0.0.0.0": "127.0.0.1", "8000": port}
    arguments = [here.get(word, word) for word in example.container("my-tokenport-cpu")["args"]]
    replica = {"engine": "llamacpp", "url": f"http://localhost:{port}", "model": "smol"}
    with (
        running([llama_server_program(), *arguments], f"http://127.0.0.1:{port}/health"),
        attached({**replica, "discover": "dns"}, model={"context_length": 2048}) as gateway,
    ):
        assert gateway.complete("1 2 3 4", max_tokens=2, temperature=0)["text"] == " 5"


def test_vllms_own_parser_takes_the_charts_arguments(example):
    command = [
        vllm_python(),
        "-c",
        PARSE_VLLM_FLAGS,
        *example.container("my-tokenport-gpu")["args"],
    ]
    variables = {**os.environ, **VLLM_ON_A_CPU}
    result = subprocess.run(command, capture_output=True, text=True, env=variables)
    assert result.stdout.endswith(f"{SMOL} smol 2048 256\n"), result.stderr[-2000:]


def test_a_vllm_workload_gets_its_models_task_and_processor_options(release):
    model = {"source": "org/model", "task": "embed", "processor_options": {"a": 1}}
    values = {"config": {"models": {"m": model}}, "engines": {"e": {"kind": "vllm", "model": "m"}}}
    release.helm("install", "my", CHART, "-f-", given=values)
    arguments = release.container("my-tokenport-e")["args"]
    assert {"--runner=pooling", '--mm-processor-kwargs={"a":1}'} <= set(arguments)


def engine_pods(release, engines, **values):
    """Install engines for the default model, and return the spec of each one's pod."""
    engines = {name: {"model": "smol", "source": "/m", **each} for name, each in engines.items()}
    release.helm("install", "my", CHART, "-f-", given={"engines": engines, **values})
    return {name: release.template(f"my-tokenport-{name}")["spec"] for name in engines}


def test_llama_cpp_gets_a_cuda_image_just_when_it_has_a_gpu_and_no_image_of_its_own(release):
    given = {"cpu": {}, "gpu": {"gpus": 1}, "own": {"gpus": 1, "image": "mine:1"}}
    pods = engine_pods(release, {name: {"kind": "llamacpp", **given[name]} for name in given})
    cpu, gpu, own = (pod["containers"][0]["image"] for pod in pods.values())
    # The names that llama.cpp's workflow docker.yml publishes.
    assert re.fullmatch(r"ghcr\.io/ggml-org/llama\.cpp:server-b\d+", cpu)
    assert (gpu, own) == (cpu.replace(":server-", ":server-cuda-"), "mine:1")


def test_vllm_runs_as_its_images_own_user_and_may_write_to_its_file_system(example):
    pod, gateway = (example.template(*name)["spec"] for name in (["my-tokenport-gpu"], []))
    # As vLLM's docker/Dockerfile makes it: `useradd --uid 2000 --gid 0`.
    assert [pod["securityContext"][key] for key in ("runAsUser", "runAsGroup")] == [2000, 0]
    # They can share a volume only if they agree on its group.
    assert pod["securityContext"]["fsGroup"] == gateway["securityContext"]["fsGroup"]
    containers = [each["containers"][0]["securityContext"] for each in (pod, gateway)]
    assert [each["readOnlyRootFilesystem"] for each in containers] == [False, True]


def test_a_user_chosen_for_all_pods_holds_for_vllm_unless_the_engine_has_its_own(release):
    root = {"runAsNonRoot": False, "runAsUser": 0}
    own = {"podSecurityContext": root, "securityContext": {"capabilities": {"add": ["IPC_LOCK"]}}}
    engines = {"plain": {"kind": "vllm"}, "own": {"kind": "vllm", **own}}
    pods = engine_pods(release, engines, podSecurityContext={"runAsUser": 1234})
    assert pods["plain"]["securityContext"] == release.template()["spec"]["securityContext"]
    assert pods["plain"]["securityContext"]["runAsUser"] == 1234
    assert root.items() <= pods["own"]["securityContext"].items()
    assert pods["own"]["containers"][0]["securityContext"] == {
        "allowPrivilegeEscalation": False,
        "readOnlyRootFilesystem": False,
        "capabilities": {"add": ["IPC_LOCK"]},
    }


def test_the_longest_names_fit(release):
    values = {"engines": {"e" * 20: {"kind": "vllm", "model": "smol"}}}
    release.helm("install", "r" * 53, CHART, "-f-", given=values)
    assert len(release.get("services")["items"]) == 2


@pytest.mark.parametrize(
    ("values", "cause"),
    [
        ({"replicas": 3}, "replicas"),
        ({"config": {"admin_key": "sk"}}, "adminKey"),
        ({"apiKeys": [{"name": "a"}]}, "value or secretKeyRef"),
        ({"engines": {"a": {"kind": "vllm", "model": "other"}}}, "not one of config.models"),
        ({"engines": {"a": {"kind": "llamacpp", "model": "smol"}}}, "GGUF"),
    ],
)
def test_a_mistake_in_the_values_is_named(cluster, values, cause):
    result = cluster.attempt("helm", "template", CHART, "-f-", given=values)
    assert (result.returncode, cause in result.stderr) == (1, True), result.stderr


def test_the_notes_warn_of_an_admin_key_with_several_pods_and_no_store(release, tmp_path):
    def notes(**values):
        values["adminKey"] = {"value": "sk-admin"}
        return release.helm("upgrade", "--install", "my", CHART, "-f-", given=values)

    assert "WARNING" in notes()
    assert "WARNING" not in notes(replicaCount=1)
    assert "WARNING" not in notes(sharedLimitsUrl={"value": "redis://valkey:6379"})
    assert "WARNING" not in notes(stateVolume={"persistentVolumeClaim": {"claimName": "state"}})
    mount = {"name": "state", "mountPath": release.checked_config(tmp_path)["state_dir"]}
    assert mount in release.container()["volumeMounts"] and release.admits(release.template())


def test_only_the_named_peers_reach_the_trainers_port(release):
    peers = [{"podSelector": {"matchLabels": {"app": "trainer"}}}]
    install = ["helm", "-n", release.namespace, "install", "my", CHART, "-f-"]
    refused = release.cluster.attempt(*install, given={"trainerPort": {"enabled": True}})
    assert "trainerPort.from" in refused.stderr
    given = {"trainerPort": {"enabled": True, "from": peers}, "workers": 4}
    release.cluster.run(*install, given=given)
    assert "--workers 4 " in " ".join(release.container()["args"])
    assert release.container()["args"][-2:] == ["--trainer-port", "8001"]
    assert [each["name"] for each in release.get("service", "my-tokenport")["spec"]["ports"]] == [
        "http"
    ]
    rules = release.get("networkpolicy", "my-tokenport-trainer")["spec"]["ingress"]
    assert {x["ports"][0]["port"]: x.get("from") for x in rules} == {"http": None, "trainer": peers}
