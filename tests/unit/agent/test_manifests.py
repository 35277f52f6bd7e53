import kubernetes_validate
import pytest
import yaml
from harness import TESTS

MANIFESTS = list(yaml.safe_load_all((TESTS.parent / "deploy/daemonset.yaml").read_text()))
POD = MANIFESTS[-1]["spec"]["template"]


@pytest.mark.parametrize("version", ["1.27", "1.30", "1.36"])
def test_the_manifests_fit_the_strict_schema_of_kubernetes(version):
    assert [kubernetes_validate.validate(each, version, strict=True) for each in MANIFESTS] == [version] * 2


def test_the_schema_would_refuse_a_field_that_a_cluster_does_not_have():
    pod = yaml.safe_load(yaml.safe_dump({"apiVersion": "v1", "kind": "Pod", **POD}))
    pod["spec"]["containers"][0]["securityContext"]["appArmorProfile"] = {"type": "Unconfined"}
    with pytest.raises(kubernetes_validate.ValidationError, match="appArmorProfile"):
        kubernetes_validate.validate(pod, "1.27", strict=True)


def test_the_pod_runs_on_tainted_nodes_and_can_use_perf_event_uprobes():
    assert {"operator": "Exists", "effect": "NoSchedule"} in POD["spec"]["tolerations"]
    assert "SYS_ADMIN" in POD["spec"]["containers"][0]["securityContext"]["capabilities"]["add"]
