"""One node on a real machine, from its config to a clean stop."""

import asyncio
import logging
import math
import signal
from collections import Counter
from collections.abc import Coroutine, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fleetlearn.errors import InputError
from fleetlearn.live.credentials import CLOUD_NUMBER, ROADSIDE, Credentials
from fleetlearn.live.device.clock import WallLoop
from fleetlearn.live.device.discovery import Discovery
from fleetlearn.live.device.interfaces import has_interface, serve_on_interface
from fleetlearn.live.device.monitor import COUNTERS, Monitor
from fleetlearn.live.device.node import DeviceNode
from fleetlearn.live.device.ports import listeners
from fleetlearn.live.device.records import FIRST_CHECK_TIME, Records, claimed, encode_outcomes, read_outcomes
from fleetlearn.live.device.study import Study
from fleetlearn.live.network import Network
from fleetlearn.live.position import position_of, projection_of
from fleetlearn.live.settings import NodeConfig
from fleetlearn.live.sockets import address
from fleetlearn.live.surroundings import Surroundings
from fleetlearn.live.worker import ModelThread
from fleetlearn.node import LinkError, Method
from fleetlearn.protocol.encoding import named_tuples
from fleetlearn.protocol.frames import Hello
from fleetlearn.protocol.letters import Letters, usual_limit_bytes
from fleetlearn.protocol.messages import Tariff
from fleetlearn.radio.beacon import BEACON_PERIOD_S
from fleetlearn.radio.model import Radio
from fleetlearn.roles import has_cloud, serves
from fleetlearn.runtime.host import Host
from fleetlearn.runtime.ledger import Ledger
from fleetlearn.runtime.measurements import Measurements
from fleetlearn.runtime.presence import stay
from fleetlearn.streams import stream

_SCAN_EVERY_S, _STUCK_S = 2.0, 300.0

log = logging.getLogger(__name__)


def run_device(config: NodeConfig, name: str, method: Method, credentials: Credentials) -> None:
    """Until SIGTERM or SIGINT. `name` is the method's."""

    async def main() -> None:
        with claimed(Path(config.folder)), ExitStack() as stack:
            await Device(config, name, method, credentials, loop, stack).run()

    torch.set_num_threads(1)  # the model's thread takes the cores
    loop = WallLoop()
    loop.run(main())


class Device:
    def __init__(
        self, config: NodeConfig, name: str, method: Method, credentials: Credentials, loop: WallLoop, stack: ExitStack
    ) -> None:
        self._config, self._method, self._loop, self._own = config, method, loop, credentials.own
        self._stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, self._stop.set)
        self._listener, self._metrics = listeners(config.network, stack)
        self._position = position_of(config.position)
        self._thread = stack.enter_context(closing(ModelThread(config.threads)))
        study = self._study = Study(config, name, method, self._own.number, self._thread)
        entries, sample_bytes = study.trainer.schema.shared_size, study.store.labelled.sample_bytes
        about = {"name": self._own.name, "number": self._own.number, "role": self._own.role, "method": name}
        self._records = Records(
            Path(config.folder), about | {"model_bytes": 4 * entries, "config": config.model_dump(exclude_none=True)}
        )
        self._host = Host(
            loop,
            study.trainer,
            self._thread,
            Radio.of(config.radio),
            Tariff(entries, 4 * entries, sample_bytes),
            CLOUD_NUMBER if has_cloud(method) else None,
            Measurements(self._records.log),
            Ledger(self._records.ledger),
            config.seed,
        )
        limit_bytes = round(1e6 * (config.network.max_message_mb or 0)) or usual_limit_bytes(entries)
        hello = Hello(model=study.digest, method=name, projection=projection_of(config.position))
        self._network = Network(credentials, hello, limit_bytes, config.network.patience_s)
        step_bits, rate = 8 * sample_bytes * config.training.batch_size, config.training.steps_per_second
        hardware = config.hardware.draw(
            stream(config.seed, "hardware", self._own.number), step_bits, rate, config.camera.camera()
        )
        letters = Letters(study.store, named_tuples(type(method)), limit_bytes)
        self._node = DeviceNode(
            method,
            self._host,
            hardware,
            self._network,
            letters,
            Surroundings(self._position),
            1e6 * config.radio.bandwidth_mbps,
            config.share_samples,
            validate_merge=study.validate_merge,
        )
        self._earlier: dict[str, float] = {}
        self._earlier_outcomes = Counter[str]()
        self._method_errors = 0
        self._disk_error: OSError | None = None

    async def run(self) -> None:
        await self._study.take_in_files()
        self._earlier = await self._study.restore()
        if self._earlier:
            self._earlier_outcomes = read_outcomes(Path(self._config.folder), self._earlier)
        where = "{}:{}".format(*self._listener.getsockname()) if self._listener else "no port"
        own, samples = self._own, len(self._node.data)
        log.info("%s (%s, node %d) has %d samples, and listens on %s.", own.name, own.role, own.number, samples, where)
        await self._keep()
        try:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(duty) for duty in self._duties()]
                await self._stop.wait()
                for task in tasks:
                    task.cancel()
        finally:
            await self._network.close()
            await self._keep()
        log.info("Stopped.")

    def _duties(self) -> list[Coroutine[Any, Any, None]]:
        settings, network = self._config.network, self._network
        duties = [
            self._work(),
            self._tick(),
            self._gather(),
            self._check(),
            self._node.keep_training(),
            self._position.follow(),
        ]
        if self._listener and settings.interface and not settings.listen:
            duties.append(serve_on_interface(self._listener, settings.interface, network.serve))
        elif self._listener:
            duties.append(network.serve(self._listener))
        if self._metrics:
            duties.append(Monitor(self._values, network.traffic.refused, self._trouble).serve(self._metrics))
        if settings.interface:
            port = self._listener.getsockname()[1] if self._listener else None
            duties.append(Discovery(network, settings.interface, settings.beacon_port, port).run())
        return duties

    @contextmanager
    def _surviving(self, news: str) -> Iterator[None]:
        """A peer's message may be one that the method cannot make sense of, and must not end the node."""
        try:
            yield
        except InputError:
            raise
        except Exception:
            self._method_errors += 1
            log.exception(news)

    async def _work(self) -> None:
        learns = self._own.role != ROADSIDE or not serves(self._method)
        await asyncio.sleep(2 * BEACON_PERIOD_S)  # a method may begin by asking who is there
        while True:
            with self._surviving("The method failed, and starts again."):
                await stay(self._loop, self._node, self._method, learns, None)
            await asyncio.sleep(BEACON_PERIOD_S)

    async def _tick(self) -> None:
        while True:
            self._loop.follow_the_clock()
            self._node.beacons.send(math.floor(self._loop.time()))
            self._network.check()
            for peer in self._config.network.peers:
                self._network.dial(address(peer))
            with self._surviving("A task failed."):
                self._loop.raise_stray_error(ignoring=LinkError)
            await self._loop.sleep_until(math.floor(self._loop.time()) + BEACON_PERIOD_S)

    async def _gather(self) -> None:
        while True:
            await asyncio.sleep(_SCAN_EVERY_S)
            await self._study.take_in_files()

    async def _check(self) -> None:
        while True:
            await asyncio.sleep(self._config.publish.every_s)
            await self._keep()

    async def _keep(self) -> None:
        """Check and publish the model, and save the state and the records. A full disk does not stop the learning."""
        try:
            await self._study.check()
            values = self._values()
            totals = {name: values[name] + self._earlier.get(name, 0) * (name != "steps") for name in COUNTERS}
            time_s = self._loop.time()
            totals |= encode_outcomes(self._earlier_outcomes, self._host.ledger.model_outcomes)
            totals[FIRST_CHECK_TIME] = self._earlier.setdefault(FIRST_CHECK_TIME, time_s)
            point = {"time_s": time_s, **self._study.scores, **totals, "samples": values["samples"]}
            self._records.add_point(
                point | {k: v for k, v in self._host.measurements.take_means().items() if k not in point}
            )
            self._records.set_aside()
            await self._study.save(totals)
            await self._thread.submit(self._records.save)
            self._disk_error = None
        except OSError as error:
            self._records.set_aside()
            self._disk_error = error
            log.warning("Cannot write in %s: %s", self._config.folder, error)

    def _trouble(self) -> str | None:
        if self._thread.stuck_s > _STUCK_S:
            return f"one job on the model has run for {self._thread.stuck_s:.0f} s"
        if error := self._network.get_error():
            return error
        if (interface := self._config.network.interface) and not has_interface(interface):
            return f"network.interface {interface} does not exist"
        return f"its folder cannot be written: {self._disk_error.strerror}" if self._disk_error else None

    def _values(self) -> dict[str, float]:
        ledger, measurements, traffic = self._host.ledger, self._host.measurements, self._network.traffic
        return self._study.values() | {
            "messages_dropped": measurements.messages_dropped,
            "chats": measurements.chats,
            "models_sent": ledger.models_sent,
            "models_delivered": ledger.models_received,
            "samples_shared": ledger.samples_shared,
            "sent_bytes": traffic.sent_bytes,
            "received_bytes": traffic.received_bytes,
            "updates_refused": measurements.updates_refused,
            "method_errors": self._method_errors,
            "peers": len(self._network.peers),
            "position_known": int(np.isfinite(self._node.beacon().plan).all()),
            "certificate_expiry_timestamp_seconds": self._network.credentials.own.expires_s,
        }
