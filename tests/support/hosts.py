"""Hosts on a private network, each a network namespace that exists only during the test."""

import contextlib
import os
import signal
import subprocess
import uuid


def run_ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Network(contextlib.ExitStack):
    def __enter__(self):
        super().__enter__()
        self.prefix, self.addresses = f"dfcm-{uuid.uuid4().hex[:8]}", {}
        self.bridge_namespace = self._create_namespace("hub")
        run_ip("-n", self.bridge_namespace, "link", "add", "name", "switch", "up", "type", "bridge")
        return self

    def _create_namespace(self, host):
        run_ip("netns", "add", namespace := f"{self.prefix}-{host}")
        self.callback(run_ip, "netns", "delete", namespace)
        return namespace

    def add_host(self, host):
        namespace, address = self._create_namespace(host), f"10.213.0.{len(self.addresses) + 1}"
        veth_pair = ["name", f"to-{host}", "type", "veth", "peer", "name", "eth0"]
        run_ip("-n", self.bridge_namespace, "link", "add", *veth_pair, "netns", namespace)
        run_ip("-n", self.bridge_namespace, "link", "set", f"to-{host}", "master", "switch", "up")
        run_ip("-n", namespace, "address", "add", f"{address}/24", "dev", "eth0")
        for link in ("lo", "eth0"):
            run_ip("-n", namespace, "link", "set", link, "up")
        self.addresses[host] = address
        return address

    def build_command(self, host, *arguments):
        return ["ip", "netns", "exec", f"{self.prefix}-{host}", *map(str, arguments)]

    def start_server(self, host, *arguments):
        redirections = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        server = self.enter_context(
            subprocess.Popen(
                self.build_command(host, *arguments), start_new_session=True, **redirections
            )
        )
        self.callback(os.killpg, server.pid, signal.SIGKILL)
