"""The files in `deploy/`, each under its own validator. Those that need a program skip without it."""

import json
import math
import os
import shutil
import socket
import subprocess

import httpx
import kubernetes_validate
import pytest
import yaml

from tests.support import ROLLSERVE, ROOT, Server, wait_until

DEPLOY = ROOT / "deploy"


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"there is no {program}")


@pytest.mark.thorough
def test_the_kubernetes_manifests():
    for manifest in yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text()):
        assert kubernetes_validate.validate(manifest, "1.33", strict=True)


@needs("systemd-analyze")
def test_the_systemd_unit(tmp_path):
    unit = tmp_path / "rollserve.service"
    unit.write_text((DEPLOY / unit.name).read_text().replace("/opt/rollserve/bin/rollserve", ROLLSERVE))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


@needs("docker-compose")
def test_the_compose_file():
    command = "docker-compose", "-f", DEPLOY / "compose.yaml", "config"
    resolved = yaml.safe_load(subprocess.check_output(command, env=os.environ | {"ROLLSERVE_API_KEY": "k"}))
    assert resolved["services"]["rollserve"]["build"]["context"] == str(ROOT.resolve())


@pytest.mark.thorough
@needs("prometheus")
def test_each_query_of_the_dashboard_has_data(tmp_path, tiny_folder):
    keys = tmp_path / "keys.json"
    user, scraper = (
        subprocess.check_output([ROLLSERVE, "keys", "add", role, "--role", role, "--file", keys], text=True).strip()
        for role in ("inference", "metrics")
    )
    panels = json.loads((DEPLOY / "grafana.json").read_text())["panels"]
    queries = [each["expr"].replace("$__rate_interval", "1m") for panel in panels for each in panel["targets"]]
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def has_data(query):
        server.invoke({"inputs": "Hi"}, headers={"x-api-key": user}).raise_for_status()
        try:
            reply = httpx.get(f"http://{address}/api/v1/query", params={"query": query})
        except httpx.ConnectError:
            return False
        return reply.is_success and any(
            math.isfinite(float(each["value"][1])) for each in reply.json()["data"]["result"]
        )

    with Server(tiny_folder, settings={"keys_file": keys}) as server:
        job = {"job_name": "rollserve", "scrape_interval": "1s", "authorization": {"credentials": scraper}}
        job["static_configs"] = [{"targets": [f"127.0.0.1:{server.port}"]}]
        (tmp_path / "prometheus.yml").write_text(yaml.safe_dump({"scrape_configs": [job]}))
        flags = "--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"
        with subprocess.Popen(["prometheus", *flags], cwd=tmp_path, stderr=subprocess.DEVNULL) as prometheus:
            try:
                for query in queries:
                    wait_until(lambda query=query: has_data(query))
            finally:
                prometheus.terminate()
