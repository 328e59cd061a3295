"""A ledger on a real database, with a clock that the test moves, and stand-ins for its callers."""

import itertools

from support.groups import entry_for
from tercet import wire
from tercet.v1.buffer_pb2 import RecordStepRequest
from tercet_buffer import tables
from tercet_buffer.ledger import LEASE_S, Ledger
from tercet_buffer.store import Store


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
        self.store = Store(self.config.run_dir)
        self.ledger = Ledger(self.config, self.store, lambda: self.now)

    def record(self, step, publish=True):
        folder = f"versions/{step}" if publish else ""
        figures = {"actor/loss": 0.5} if step else {}
        request = RecordStepRequest(epoch=self.epoch, step=step, metrics=figures, version_folder=folder, vocab_size=10)
        return self.ledger.record_step(request)

    def claim(self, explorer="a", limit=100, version=None):
        return self.ledger.claim(explorer, limit, version)

    def send(self, *entries):
        self.ledger.receive({f"{next(self._ids)}-0".encode(): entry for entry in entries})

    def explore(self, **outcome):
        """Claim what there is and deliver it."""
        claimed = self.claim()
        self.send(*(entry_for(each, claimed.weights.step, **outcome) for each in claimed.assignments))
        return claimed

    def let_leases_expire(self):
        self.now += LEASE_S + 1
        self.ledger.check_deadlines()

    def batch(self, number):
        """None if it is not recorded."""
        with self.store.reading() as db:
            if tables.batch_hyperparameters(db, tables.TRAINER, number) is None:
                return None
            members = tables.batch_members(db, tables.TRAINER, number)
            return [wire.decode_group(tables.load_payload(db, serial)) for serial, _ in members]

    def rows(self, table):
        with self.store.reading() as db:
            return db.execute(table.select()).all()
