"""A ledger on a real database, with a clock that the test moves, and stand-ins for its callers."""

import itertools

from support.groups import entry_for
from tercet.records import wire
from tercet.v1.buffer_pb2 import RecordStepRequest
from tercet.v1.common_pb2 import Snapshot
from tercet_buffer.client_tables import ClientTables
from tercet_buffer.db.store import Store
from tercet_buffer.run.ledger import LEASE_S, Ledger
from tercet_buffer.run.plans import admission_for
from tercet_buffer.tables import stored

OPEN_STORES = []


class Bench:
    def __init__(self, config):
        self.now, self._ids, self.store = 0.0, itertools.count(), None
        self.open(config)
        self.epoch = self.ledger.attach_trainer().epoch

    def open(self, config=None):
        """As a restarted buffer would."""
        self.config = config or self.config
        self.config.run_dir.mkdir(exist_ok=True)
        if self.store:
            self.store.close()
        self.store, admission = Store(self.config), admission_for(self.config)
        self.store.take_over()
        self.tables = ClientTables(self.config, self.store, admission)
        self.ledger = Ledger(self.config, self.store, admission, lambda: self.now)
        OPEN_STORES.append(self.store)

    def record(self, step, publish=True, suffix=""):
        folder = f"versions/{step}{suffix}" if publish else ""
        figures = {"actor/loss": 0.5} if step else {}
        request = RecordStepRequest(epoch=self.epoch, step=step, metrics=figures, version_folder=folder)
        return self.ledger.record_step(request)

    def claim(self, explorer="a", limit=100):
        return self.ledger.claim(explorer, limit)

    def send(self, *entries):
        self.ledger.receive({f"{next(self._ids)}-0".encode(): entry for entry in entries})

    def explore(self, **outcome):
        """Claim what there is and deliver it."""
        claimed = self.claim()
        self.send(*(entry_for(assignment, claimed.weights.step, **outcome) for assignment in claimed.assignments))
        return claimed

    def let_leases_expire(self):
        self.now += LEASE_S + 1
        self.ledger.maintain()

    def train(self, first, last):
        for step in range(first, last + 1):
            while self.batch(step) is None:
                assert self.explore().assignments
            self.record(step)

    def checkpoint(self, step):
        return self.ledger.record_checkpoint(self.epoch, Snapshot(step=step, folder=f"checkpoints/{step}"))

    def batch(self, number):
        """None if it is not recorded."""
        with self.store.reading() as db:
            if stored.batch_hyperparameters(db, stored.TRAINER, number) is None:
                return None
            members = stored.batch_members(db, stored.TRAINER, number)
            return [wire.decode_group(stored.load_payload(db, serial)) for serial, _ in members]

    def rows(self, table):
        with self.store.reading() as db:
            return db.execute(table.select()).all()


def started(project, *overrides):
    bench = Bench(project.config(*overrides))
    bench.record(0)
    return bench
