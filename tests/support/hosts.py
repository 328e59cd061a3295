"""Hosts on a private network: network namespaces inside a user namespace, which need no privileges."""

import subprocess


class Network:
    """The first host is also the switch. Host n is 10.9.0.n."""

    def __init__(self, count):
        self._holders = {}
        self._hold(1, ["unshare", "--map-root-user", "--net"])
        self.shell(1, "ip link add switch type bridge; ip addr add 10.9.0.1/24 dev switch; ip link set switch up")
        for host in range(2, count + 1):
            self._hold(host, [*self.on(1), "unshare", "--net"])
            self.shell(1, f"ip link add port{host} type veth peer name eth0 netns {self._holders[host].pid}")
            self.shell(1, f"ip link set port{host} master switch up")
            self.shell(host, f"ip addr add 10.9.0.{host}/24 dev eth0; ip link set eth0 up")

    def on(self, host):
        """Put this before a command."""
        return ["nsenter", f"--target={self._holders[host].pid}", "--user", "--net", "--preserve-credentials"]

    def shell(self, host, script):
        subprocess.run([*self.on(host), "sh", "-ec", script], check=True)

    def close(self):
        for holder in self._holders.values():
            holder.communicate()

    def _hold(self, host, prefix):
        command = [*prefix, "sh", "-ec", "ip link set lo up; echo ready; exec cat"]
        self._holders[host] = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self._holders[host].stdout.readline() == b"ready\n"
