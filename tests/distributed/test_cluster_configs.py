"""The files in cluster_configs/, and the clusters that the command starts from them."""

import asyncio
import contextlib
import importlib.metadata
import os
import re
import shlex
import shutil
import signal
import socket
import stat
import subprocess
import sys
import tomllib
from pathlib import Path

import dask.config
import distributed
import jsonschema
import kubernetes_validate
import psutil
import pytest
import yaml
from distributed.cli import dask_scheduler, dask_worker
from tornado.iostream import SSLIOStream, StreamClosedError

from dfcm.cli import cluster_config
from dfcm.cli.cluster_config import read_settings, start_cluster, start_local_cluster
from dfcm.dataflow import tls
from dfcm.errors import ClusterError, InputError
from support import REPOSITORY_ROOT

CONFIG_DIRECTORY = REPOSITORY_ROOT / "cluster_configs"
MANIFEST = CONFIG_DIRECTORY / "kubernetes" / "daskjob.yaml"
SLURM_CONFIG = "cluster: slurm\njobs: 1\ncores: 2\nmemory: 1GiB\n"
LOOPBACK_INTERFACE = next(
    name
    for name, addresses in psutil.net_if_addrs().items()
    if any(address.address == "127.0.0.1" for address in addresses)
)


@pytest.fixture(autouse=True)
def mock_command(tmp_path, monkeypatch):
    """Change to an empty home directory; return a function that installs a mock on the PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(dask.config, "PATH", str(tmp_path))  # dask-jobqueue writes there on import

    def install_script(name, body):
        script = tmp_path / "bin" / name
        script.write_text(f'#!/usr/bin/env bash\necho "$*" >> {name}.calls\n{body}\n')
        script.chmod(0o755)

    return install_script


def read_calls(name):
    log = Path(f"{name}.calls")
    return log.read_text().splitlines() if log.exists() else []


def write_config(text):
    Path("cluster.yaml").write_text(text)
    return Path("cluster.yaml")


def get_listeners(pids):
    return {
        connection.laddr
        for pid in pids
        for connection in psutil.Process(pid).net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def parse_options(command, arguments):
    """Parse `arguments` with the parser of the dask CLI `command`."""
    return command.main.make_context("dask", list(arguments)).params


def assert_key_is_required(client):
    """The scheduler, nannies and workers reject other keys, and serve no HTTP pages."""
    scheduler = client.scheduler_info(n_workers=-1)
    workers = scheduler["workers"]
    addresses = [client.scheduler.address, *workers, *(w["nanny"] for w in workers.values())]
    other_key = distributed.Security.temporary()
    other_key.tls_ca_file = client.security.tls_ca_file  # it trusts the servers' certificate

    async def request_identity(address, security):
        arguments = security.get_connection_args("client")
        async with distributed.rpc(address, connection_args=arguments, timeout=0.2) as server:
            return await server.identity()

    for address in addresses:
        assert address.startswith("tls://")
        with pytest.raises(OSError):
            client.sync(request_identity, address, other_key)
        with pytest.raises(OSError):
            unencrypted = distributed.Security(require_encryption=False)
            client.sync(request_identity, address.replace("tls:", "tcp:"), unencrypted)
    for server in (scheduler, *workers.values()):
        for path in ("/health", "/metrics", "/info/main/logs.html", "/status"):
            with socket.create_connection(("127.0.0.1", server["services"]["dashboard"])) as http:
                http.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
                assert b" 404 " in http.recv(100)
    assert client.submit(sum, [1, 2], pure=False).result() == 3


def assert_tls_errors_are_isolated(client):
    def get_close_fd_module():
        from tornado.iostream import SSLIOStream

        return SSLIOStream.close_fd.__module__

    assert {
        client.run_on_scheduler(get_close_fd_module),
        *client.run(get_close_fd_module).values(),
        *client.run(get_close_fd_module, nanny=True).values(),
    } == {tls.__name__}


def test_a_broken_tls_connection_does_not_break_another():
    security = distributed.Security.temporary()

    async def connect_pair():
        server_socket, client_socket = socket.socketpair()
        server_socket = security.get_listen_args("worker")["ssl_context"].wrap_socket(
            server_socket, server_side=True, do_handshake_on_connect=False
        )
        client_socket = security.get_connection_args("client")["ssl_context"].wrap_socket(
            client_socket, do_handshake_on_connect=False
        )
        streams = SSLIOStream(server_socket), SSLIOStream(client_socket)
        await asyncio.gather(*(stream.wait_for_handshake() for stream in streams))
        return streams

    async def read_after_disconnect():
        (reader, writer), (broken, peer) = await connect_pair(), await connect_pair()
        peer.close()
        with pytest.raises(StreamClosedError):
            await broken.write(b"x")  # EPIPE
        message = reader.read_bytes(2)  # no data is available yet
        await writer.write(b"ok")
        try:
            return await message
        finally:
            reader.close()
            writer.close()

    tls.install_error_isolation()
    assert asyncio.run(read_after_disconnect()) == b"ok"


# Local clusters


@pytest.mark.parametrize(("name", "threads"), [("laptop.yaml", 2), ("large-machine.yaml", 4)])
def test_local_configs_use_tls_on_loopback_and_release_resources(name, threads, monkeypatch):
    monkeypatch.setattr(cluster_config, "CPU_COUNT", 4)  # the same size on any machine
    initial_listeners = get_listeners([os.getpid()])
    with start_cluster(CONFIG_DIRECTORY / name) as client:
        assert distributed.default_client() is client
        assert client.submit(sum, [1, 2]).result() == 3
        assert list(client.nthreads().values()) == [threads] * (4 // threads)
        pids = list(client.run(os.getpid).values())
        assert os.getpid() not in pids
        new_listeners = get_listeners([os.getpid(), *pids]) - initial_listeners
        assert {address.ip for address in new_listeners} == {"127.0.0.1"}
        assert_tls_errors_are_isolated(client)
        assert_key_is_required(client)
    assert get_listeners([os.getpid()]) <= initial_listeners
    assert not any(map(psutil.pid_exists, pids))


def test_local_cluster_needs_no_bokeh_and_prints_nothing():
    script = (
        "import sys; sys.modules['bokeh'] = None\n"
        "from dfcm.cli.cluster_config import start_local_cluster\n"
        "with start_local_cluster(1, 1, '1GiB') as client:\n"
        "    assert isinstance(client.submit(int, 'x').exception(), ValueError)\n"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize(("workers", "threads"), [(1, 8), (3, 2), (16, 1)])
def test_threads_default_to_cores_per_worker(workers, threads, monkeypatch):
    def raise_thread_count(**options):
        raise LookupError(options["threads_per_worker"])

    monkeypatch.setattr(cluster_config, "CPU_COUNT", 8)
    monkeypatch.setattr(cluster_config, "LocalCluster", raise_thread_count)
    with pytest.raises(LookupError, match=f"^{threads}$"), start_local_cluster(workers, None, None):
        pass


@pytest.mark.parametrize("arguments", [(0, None, None), (1, -1, None), (1, 1, "lots")])
def test_local_cluster_rejects_invalid_sizes(arguments):
    with pytest.raises(InputError, match="must be"), start_local_cluster(*arguments):
        pass


# Invalid config files


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        ("- local", "key: value"),
        ("cluster: [local", "not valid YAML"),
        ("workers: 2", "cluster: local"),
        ("cluster: pbs", "got 'pbs'"),
        ("cluster: local\nworker: 2", "Did you mean 'workers'"),
        ("cluster: local\nqueue: short", "Its keys are 'workers'"),
        ("cluster: local\nworkers: two", "whole number"),
        ("cluster: local\nworkers: yes", "whole number"),
        ("cluster: local\ndashboard: 8787", "true or false"),
        ("cluster: local\nmemory_limit: 16", "unit"),
        ("cluster: local\nmemory_limit: ''", "unit"),
        ("cluster: local\nworker_timeout: soon", "30m"),
        ("cluster: local\nworker_timeout: -1", "30m"),
        ("cluster: slurm\ncores: 2", "'jobs', 'memory'"),
        (SLURM_CONFIG + "walltime: 12:00:00", "in quotes"),
        (SLURM_CONFIG + "wall_time: '12:00:00'", "Did you mean 'walltime'"),
        (SLURM_CONFIG + "account: 0123", "in quotes"),
        (SLURM_CONFIG + "processes: 3", "divide"),
        (SLURM_CONFIG + "job_script_prologue: module load python", "list of strings"),
        (SLURM_CONFIG + "security: false", "no key 'security'"),
        (SLURM_CONFIG + "interface: absent0", LOOPBACK_INTERFACE),
        (SLURM_CONFIG + "shared_temp_directory: two words", "no spaces"),
        (SLURM_CONFIG + "log_directory: cluster.yaml/logs", "Cannot write"),
    ],
)
def test_invalid_settings_raise_input_error(text, message, mock_command):
    mock_command("sbatch", "exit 1")
    with pytest.raises(InputError, match=message), start_cluster(write_config(text)):
        pass


@pytest.mark.parametrize(
    ("path", "message"),
    [
        (Path("absent.yaml"), "no cluster config"),
        (CONFIG_DIRECTORY, "Cannot read"),
        (MANIFEST, "kubectl"),
    ],
)
def test_invalid_config_paths_raise_input_error(path, message):
    with pytest.raises(InputError, match=message), start_cluster(path):
        pass


@pytest.mark.parametrize(
    ("module", "text", "extra"),
    [
        ("dask_jobqueue", SLURM_CONFIG, "jobqueue"),
        ("bokeh", "cluster: local\ndashboard: true", "dashboard"),
    ],
)
def test_missing_dependency_error_names_the_extra(module, text, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InputError, match=rf'"\.\[{extra}\]"'), start_cluster(write_config(text)):
        pass


# SLURM


@pytest.fixture
def slurm_config(mock_command):
    """Mock SLURM to save job scripts without running them; return a config file writer."""
    mock_command("sbatch", 'cp "$1" job-$$.sh; echo "Submitted batch job $$"')
    mock_command("scancel", "")
    return lambda text: write_config(f"{text}\ninterface: {LOOPBACK_INTERFACE}")


def test_slurm_config_submits_its_jobs_and_cancels_them(slurm_config):
    timeout_before = dask.config.get("dfcm.worker-timeout", None)
    with start_cluster(slurm_config((CONFIG_DIRECTORY / "slurm.yaml").read_text())) as client:
        assert distributed.default_client() is client
        assert dask.config.get("dfcm.worker-timeout") == "30m"
        scripts = list(Path().glob("job-*.sh"))
        assert len(scripts) == 4
        lines = scripts[0].read_text().splitlines()
        assert {"#SBATCH --cpus-per-task=16", "#SBATCH --mem=32G", "#SBATCH -t 04:00:00"} <= {
            *lines
        }
        [preload] = shlex.split(re.search(r"dfcm_preload=('.*?')", "\n".join(lines), re.S)[1])
        worker = parse_options(
            dask_worker, shlex.split(lines[-1].replace("$dfcm_preload", preload))[3:]
        )
        assert (int(worker["n_workers"]), worker["nthreads"]) == (4, 4)
        assert worker["scheduler"].startswith("tls://")
        key = Path(worker["tls_key"])
        assert [stat.S_IMODE(path.stat().st_mode) for path in (key, key.parent)] == [0o600, 0o700]
    assert sorted(read_calls("scancel")) == sorted(
        path.stem.removeprefix("job-") for path in scripts
    )
    assert not key.parent.exists()
    assert dask.config.get("dfcm.worker-timeout", None) == timeout_before


def test_optional_slurm_settings_are_passed_to_dask_jobqueue(slurm_config):
    optional_settings = (
        (CONFIG_DIRECTORY / "slurm.yaml").read_text().split("may need:\n")[1].replace("\n# ", "\n")
    )
    settings = yaml.safe_load(SLURM_CONFIG + optional_settings.removeprefix("# "))
    del settings["interface"], settings["shared_temp_directory"]
    settings |= {"python": "/my/python", "job_directives_skip": ["--mem"]}
    with start_cluster(slurm_config(yaml.dump(settings))):
        script = next(Path().glob("job-*.sh")).read_text()
    for part in ("-p compute", "-A my-project", "$TMPDIR", "module load", "--qos", "/my/python"):
        assert part in script
    assert "#SBATCH --mem" not in script


def test_slurm_workers_use_tls_and_reject_other_keys(slurm_config):
    initial_listeners = get_listeners([os.getpid()])
    with start_cluster(slurm_config(SLURM_CONFIG)) as client:
        job = subprocess.Popen(["bash", next(Path().glob("job-*.sh"))], start_new_session=True)
        try:
            client.wait_for_workers(1, timeout=120)
            assert client.submit(sum, [1, 2]).result() == 3
            [(address, worker)] = client.scheduler_info()["workers"].items()
            assert address.startswith("tls://") and worker["nanny"].startswith("tls://")
            pids = [os.getpid(), *client.run(os.getpid).values()]
            new_listeners = get_listeners(pids) - initial_listeners
            assert {address.ip for address in new_listeners} == {"127.0.0.1"}
            assert_tls_errors_are_isolated(client)
            assert_key_is_required(client)
            other_key = distributed.Security.temporary()
            other_key.tls_ca_file = client.security.tls_ca_file  # it trusts the scheduler
            with pytest.raises(OSError):
                distributed.Client(client.scheduler.address, security=other_key, timeout=0.5)
        finally:
            os.killpg(job.pid, signal.SIGKILL)
            job.wait()


def test_sbatch_failure_raises_cluster_error(slurm_config, mock_command):
    mock_command("sbatch", "echo 'invalid partition' >&2; exit 1")
    with (
        pytest.raises(ClusterError, match="invalid partition"),
        start_cluster(slurm_config(SLURM_CONFIG)),
    ):
        pass
    assert not list(Path().glob(".dfcm-tls-*"))


def test_missing_sbatch_raises_cluster_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with (
        pytest.raises(ClusterError, match="not on the PATH"),
        start_cluster(write_config(SLURM_CONFIG)),
    ):
        pass


# The sbatch script


def create_signaling_script(signal_name, code=143):
    """Return a mock dfcm script that signals its parent, and exits 0.1 s after SIGTERM."""
    return (
        f"trap 'sleep 0.1; touch stopped; exit {code}' TERM; kill -{signal_name} $PPID\n"
        "for _ in {1..1000}; do sleep 0.02; done"
    )


@pytest.fixture
def sbatch_runner(mock_command):
    def run_script(dfcm_script, restarts=0, preempt_time="None"):
        """Return the exit code of fit.sbatch, and whether it requeued the job."""
        mock_command("dfcm", dfcm_script)
        mock_command(
            "scontrol", f"echo 'JobId=7 PreemptEligibleTime=2030 PreemptTime={preempt_time}'"
        )
        Path("scontrol.calls").unlink(missing_ok=True)
        result = subprocess.run(
            ["bash", CONFIG_DIRECTORY / "fit.sbatch", "data.zarr", "-k", "8"],
            env={**os.environ, "SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": str(restarts)},
        )
        assert read_calls("dfcm")[-1] == "fit data.zarr -k 8"
        return result.returncode, "requeue 7" in read_calls("scontrol")

    return run_script


@pytest.mark.parametrize("code", [0, 1, 2, 3, 4, 5, 130, 137, 143])
def test_only_the_cluster_failure_exit_code_requeues(code, sbatch_runner):
    assert sbatch_runner(f"exit {code}") == (code, code == 4)


def test_cluster_failure_limit_is_independent_of_restart_count(sbatch_runner):
    assert [sbatch_runner("exit 4", restarts=10 + i)[1] for i in range(4)] == [True] * 3 + [False]
    assert not list(Path().glob(".dfcm-*"))


@pytest.mark.parametrize(
    ("signal_name", "code", "options", "is_requeued"),
    [
        pytest.param("USR1", 143, {}, True, id="time limit"),
        pytest.param("USR1", 143, {"restarts": 50}, False, id="too many restarts"),
        pytest.param("USR1", 0, {}, False, id="finished at the time limit"),
        pytest.param("USR1", 3, {}, False, id="finished unconverged"),
        pytest.param("TERM", 143, {"preempt_time": "2030-01-01"}, True, id="pre-emption"),
        pytest.param("TERM", 143, {}, False, id="scancel"),
        pytest.param("TERM", 4, {}, False, id="scancel of the workers too"),
    ],
)
def test_signals_stop_dfcm_before_any_requeue(
    signal_name, code, options, is_requeued, sbatch_runner
):
    script = create_signaling_script(signal_name, code)
    assert sbatch_runner(script, **options) == (code, is_requeued)
    assert Path("stopped").exists()


def test_workers_and_driver_have_the_same_walltime():
    walltime = read_settings(CONFIG_DIRECTORY / "slurm.yaml")[1]["walltime"]
    assert f"#SBATCH --time={walltime}\n" in (CONFIG_DIRECTORY / "fit.sbatch").read_text()


# Kubernetes


@pytest.fixture
def policy():
    return next(yaml.safe_load_all(MANIFEST.read_text()))


@pytest.fixture
def job():
    return list(yaml.safe_load_all(MANIFEST.read_text()))[1]


def get_pod_specs(job):
    cluster = job["spec"]["cluster"]["spec"]
    return [part["spec"] for part in (job["spec"]["job"], cluster["scheduler"], cluster["worker"])]


def forbid_unknown_fields(schema):
    """Return a copy of `schema` that rejects unknown fields, which Kubernetes silently drops."""
    if isinstance(schema, dict):
        schema = {key: forbid_unknown_fields(value) for key, value in schema.items()}
        if schema.get("type") == "object" and "properties" in schema:
            schema.setdefault("additionalProperties", False)
    return schema


def test_daskjob_matches_the_operator_schema(job):
    package_files = importlib.metadata.files("dask-kubernetes")
    [file] = [path for path in package_files if path.match("crds/daskjob.yaml")]
    definition = yaml.load(file.read_text(), getattr(yaml, "CSafeLoader", yaml.SafeLoader))["spec"]
    [version] = definition["versions"]
    assert job["apiVersion"] == f"{definition['group']}/{version['name']}"
    assert job["kind"] == definition["names"]["kind"]
    schema = forbid_unknown_fields(version["schema"]["openAPIV3Schema"]["properties"]["spec"])
    validator = jsonschema.Draft4Validator(schema)
    validator.validate(job["spec"])
    get_pod_specs(job)[2]["containers"][0]["volumeMount"] = []
    assert not validator.is_valid(job["spec"])


def test_network_policy_matches_the_kubernetes_schema(policy):
    kubernetes_validate.validate(policy, "1.33", strict=True)
    policy["spec"]["ingress"][0]["form"] = []
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(policy, "1.33", strict=True)


def test_ingress_is_restricted_to_the_pods_of_the_job(policy, job):
    job_labels = {"dask.org/cluster-name": job["metadata"]["name"]}
    assert policy["spec"] == {
        "podSelector": {"matchLabels": job_labels},
        "policyTypes": ["Ingress"],
        "ingress": [{"from": [{"podSelector": {"matchLabels": job_labels}}]}],
    }
    service = job["spec"]["cluster"]["spec"]["scheduler"]["service"]
    assert service["type"] == "ClusterIP"
    assert service["selector"] == job_labels | {"dask.org/component": "scheduler"}
    for command, pod in zip((dask_scheduler, dask_worker), get_pod_specs(job)[1:], strict=True):
        options = parse_options(command, pod["containers"][0]["args"])
        assert options["dashboard_address"] == "127.0.0.1:0"


def test_every_pod_requires_the_secret(job):
    name = job["metadata"]["name"]
    for pod in get_pod_specs(job):
        [volume] = [volume for volume in pod["volumes"] if "secret" in volume]
        assert volume["secret"] == {"secretName": f"{name}-tls", "defaultMode": 0o440}
        [container] = pod["containers"]
        [mount] = [mount for mount in container["volumeMounts"] if mount["name"] == volume["name"]]
        environment = {variable["name"]: variable["value"] for variable in container["env"]}
        assert environment["DASK_SCHEDULER_ADDRESS"] == f"tls://{name}-scheduler:8786"
        assert environment["DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION"] == "True"
        paths = {value for key, value in environment.items() if "__TLS__" in key}
        assert paths == {f"{mount['mountPath']}/tls.pem"}


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl, to generate the key")
def test_pod_commands_start_a_cluster_with_the_documented_key(job, mock_command, tmp_path):
    mock_command("kubectl", "cat > tls.pem")
    key_command = re.search(r"openssl .*?\n.*?\n", MANIFEST.read_text())[0].replace("\n#  ", "\n")
    assert key_command in (REPOSITORY_ROOT / "docs" / "cluster-configs.md").read_text()
    subprocess.run(["sh", "-c", key_command], check=True, capture_output=True)
    assert read_calls("kubectl") == [
        "create secret generic dfcm-fit-tls --from-file=tls.pem=/dev/stdin"
    ]
    with socket.create_server(("127.0.0.1", 0)) as reservation:
        port = reservation.getsockname()[1]

    def localize_text(text):
        text = text.replace("/etc/dfcm-tls", str(tmp_path)).replace("8786", str(port))
        return text.replace("dfcm-fit-scheduler", "127.0.0.1")

    def get_environment(container):
        return {variable["name"]: localize_text(variable["value"]) for variable in container["env"]}

    driver, *servers = (pod["containers"][0] for pod in get_pod_specs(job))
    with contextlib.ExitStack() as stack:
        for server in servers:
            command = [*server["command"], *map(localize_text, server["args"]), "--host=127.0.0.1"]
            environment = os.environ | get_environment(server)
            process = subprocess.Popen(
                [sys.executable, "-m", *command], env=environment, start_new_session=True
            )
            stack.enter_context(process)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        settings = dask.config.collect_env(get_environment(driver))
        stack.enter_context(dask.config.set(dict(flatten_config(settings))))
        client = stack.enter_context(distributed.Client(timeout=120))
        client.wait_for_workers(1, timeout=120)
        assert_tls_errors_are_isolated(client)
        assert_key_is_required(client)


def flatten_config(settings, prefix=""):
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from flatten_config(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


@pytest.mark.parametrize(
    ("dfcm_script", "code", "run_count"),
    [
        ("exit 0", 0, 1),
        ("exit 3", 3, 1),
        ("exit 4", 4, 10),
        (create_signaling_script("TERM"), 143, 1),
    ],
    ids=["done", "unconverged", "cluster failure", "eviction"],
)
def test_driver_retries_only_cluster_failures(dfcm_script, code, run_count, job, mock_command):
    mock_command("dfcm", dfcm_script)
    [driver] = get_pod_specs(job)[0]["containers"]
    assert subprocess.run([*driver["command"], *driver["args"]]).returncode == code
    assert read_calls("dfcm") == [" ".join(["fit", *driver["args"]])] * run_count


def test_dockerfile_copies_all_build_inputs(job):
    dockerfile = (MANIFEST.parent / "Dockerfile").read_text()
    copies = [line.split()[1:-1] for line in dockerfile.splitlines() if line.startswith("COPY")]
    copied = {source for sources in copies for source in sources}
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    assert copied >= {
        "pyproject.toml",
        "dfcm",
        project["readme"],
        *project.get("license-files", []),
    }
    assert all((REPOSITORY_ROOT / source).exists() for source in copied)
    assert '"/src[s3]"' in dockerfile and "s3" in project["optional-dependencies"]
    [image] = {pod["containers"][0]["image"] for pod in get_pod_specs(job)}
    assert image in dockerfile
