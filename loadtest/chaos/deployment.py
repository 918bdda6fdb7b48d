"""Workers on a three-node cluster: classifiers and replica store nodes for each shard."""

import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from keepline.loadtest.chaos.cluster import Cluster


class WorkerName(NamedTuple):
    role: str
    shard: int | None
    replica: int

    def __str__(self) -> str:
        return f"{self.role}-{self.shard or 0}-{self.replica}"


class Deployment:
    def __init__(self, cluster: Cluster, replicas: int) -> None:
        self.cluster = cluster
        self.replicas = replicas
        # The caller's own settings could name another server, or another store.
        self._environment = {name: value for name, value in os.environ.items() if not name.startswith("KEEPLINE_")}
        self._environment["KEEPLINE_STREAMS_REPLICAS"] = "3"

    @property
    def shards(self) -> list[int | None]:
        return list(range(self.cluster.shards)) if self.cluster.shards else [None]

    def workers(self, *roles: str) -> Iterator[WorkerName]:
        for role in roles or ("classifier", "externalizer", "assembler"):
            yield from (WorkerName(role, shard, replica) for shard in self.shards for replica in range(self.replicas))

    def store(self, worker: WorkerName) -> Path:
        disk = self.cluster.disk
        folder = disk.folder if disk and not worker.replica else self.cluster.data
        return folder / f"store-{'all' if worker.shard is None else worker.shard}-{worker.replica}"

    def start(self, *workers: WorkerName) -> None:
        for worker in workers:
            command = [sys.executable, "-P", "-m", "keepline.cli", "worker", worker.role, "--url", self.cluster.url]
            command += ["--store", str(self.store(worker))]
            command += [] if worker.shard is None else ["--shard", str(worker.shard)]
            self.cluster.supervisor.start(
                str(worker), self.cluster.command(command), self._environment, self.log_path(worker)
            )

    def stop(self, *workers: WorkerName) -> None:
        self.cluster.supervisor.stop(*map(str, workers))

    def log_path(self, worker: WorkerName) -> Path:
        return self.cluster.data / f"{worker}.log"
