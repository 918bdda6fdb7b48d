class Shelf:
    """For snapshots of the record. It counts those that are found."""

    def __init__(self):
        self.saved, self.loaded = {}, 0

    def load(self, ledger, name, variant):
        self.loaded += (name, variant) in self.saved
        return self.saved.get((name, variant))

    def save(self, ledger, name, variant, snapshot):
        self.saved[name, variant] = snapshot
