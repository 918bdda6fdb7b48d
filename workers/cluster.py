"""A three-node JetStream cluster on loopback, supervised. It runs no workers."""

import json
import time
from pathlib import Path
from typing import Any, Self

from keepline.client.connection import connect
from keepline.client.requester import NoAnswer, Requester
from keepline.schemas.errors import KeeplineError
from keepline.workers.accounts import shard_mappings
from keepline.workers.loop import run_loop
from keepline.workers.stack import claim_port, find_nats_server
from keepline.workers.supervisor import Supervisor

NODES = ("nats-0", "nats-1", "nats-2")

_HOST = "127.0.0.1"
_START_SECONDS = 60


class Cluster:
    """`with Cluster(data) as cluster:` serves at `cluster.url`. A killed node comes back; a stopped one does not.

    Workers may be started under `cluster.supervisor`. They need KEEPLINE_STREAMS_REPLICAS=3.
    """

    def __init__(self, data: Path, *, shards: int | None = None) -> None:
        self._binary = find_nats_server()
        self.data = data.absolute()
        self.shards = shards
        ports: set[int] = set()
        while len(ports) < 2 * len(NODES):
            ports.add(claim_port())
        self._ports = {name: (ports.pop(), ports.pop()) for name in NODES}
        self.urls = {name: f"nats://{_HOST}:{port}" for name, (port, _) in self._ports.items()}
        self.url = ",".join(self.urls.values())

    def __enter__(self) -> Self:
        self.data.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.supervisor = Supervisor()
        try:
            self.start(*NODES)
            self.wait_until_serving()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self.supervisor.close()

    def start(self, *names: str) -> None:
        """Each node starts with the present value of `shards`."""
        for name in names:
            config = self.data / f"{name}.conf"
            config.write_text(self._config(name))
            self.supervisor.start(name, [self._binary, "-c", str(config)], output=self.data / f"{name}.log")

    def stop(self, *names: str) -> None:
        self.supervisor.stop(*names)

    def pid(self, name: str) -> int:
        return self.supervisor.pid(name)

    async def leader(self, stream: str = "EVENTS") -> str | None:
        """The node that leads a stream; None during an election."""
        leader: str | None = (await self._api(f"STREAM.INFO.{stream}")).get("cluster", {}).get("leader")
        return leader or None

    def wait_until_serving(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        # Only the cluster's elected leader answers this.
        while "total" not in (answer := run_loop(lambda: self._api("STREAM.NAMES"))) or "error" in answer:
            if time.monotonic() > deadline:
                raise KeeplineError("unavailable", f"the cluster has no leader after {_START_SECONDS} s")
            time.sleep(0.1)

    async def _api(self, endpoint: str) -> dict[str, Any]:
        try:
            connection = await connect(self.url)
        except KeeplineError:
            return {}
        try:
            return dict(json.loads(await Requester(connection).ask(f"$JS.API.{endpoint}", b"", None, 1)))
        except NoAnswer:
            return {}
        finally:
            await connection.close()

    def _config(self, name: str) -> str:
        port, route_port = self._ports[name]
        routes = [f"nats://{_HOST}:{route}" for other, (_, route) in self._ports.items() if other != name]
        return (
            f'server_name: {name}\nlisten: "{_HOST}:{port}"\n'
            f"jetstream {{ store_dir: {json.dumps(str(self.data / name), ensure_ascii=False)} }}\n"
            f'cluster {{ name: keepline, listen: "{_HOST}:{route_port}", routes: {json.dumps(routes)} }}\n'
        ) + (shard_mappings(self.shards) if self.shards else "")
