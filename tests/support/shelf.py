class Shelf:
    """For snapshots of the record. It lists those that are asked for, and counts those that are found."""

    def __init__(self):
        self.saved, self.asked, self.loaded = {}, [], 0

    def load(self, ledger, name, variant):
        self.asked.append(name)
        self.loaded += (name, variant) in self.saved
        return self.saved.get((name, variant))

    def save(self, ledger, name, variant, snapshot):
        self.saved[name, variant] = snapshot
