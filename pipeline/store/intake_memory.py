"""What intake remembers of a session, kept in the store's tables."""

from collections.abc import Iterator

from keepline.pipeline.session.intake import Closer, Packed, Piece
from keepline.pipeline.store.packing import Packer
from keepline.pipeline.store.reader import with_prefix
from keepline.pipeline.store.tables import NUMBER, Tables, Transaction, compress_piece, decompress, short_hash


class StoredMemory:
    def __init__(self, txn: Transaction, tables: Tables, session_number: int, packer: Packer) -> None:
        self._txn, self._tables, self._session = txn, tables, NUMBER.pack(session_number)
        self._packer = packer

    def keep_piece(self, piece: Piece, body: bytes) -> None:
        key = self._key(piece.upload)
        if piece.number == 1 and not any(with_prefix(self._txn, self._tables.pieces, key)):
            self._packer.begin(key)
        self._packer.add(key, piece.number, body)
        self._txn.put(key + NUMBER.pack(piece.number), compress_piece(body), db=self._tables.pieces)

    def packed(self, closer: Closer) -> Packed | None:
        return self._packer.finish(self._key(closer.upload), closer.closing)

    def pieces_of(self, upload: str) -> Iterator[tuple[int, bytes]]:
        for key, value in with_prefix(self._txn, self._tables.pieces, self._key(upload)):
            yield NUMBER.unpack(key[-NUMBER.size :])[0], decompress(value, "a part of an event")

    def drop_pieces(self, upload: str) -> None:
        cursor, prefix = self._txn.cursor(db=self._tables.pieces), self._key(upload)
        while cursor.set_range(prefix) and cursor.key().startswith(prefix):
            cursor.delete()

    def keep_digest(self, event_id: str, digest: bytes) -> None:
        self._txn.put(self._key(event_id) + digest, b"", db=self._tables.ids)

    def digests_of(self, event_id: str) -> list[bytes]:
        prefix = self._key(event_id)
        return [key[len(prefix) :] for key, _ in with_prefix(self._txn, self._tables.ids, prefix)]

    def _key(self, name: str) -> bytes:
        return self._session + short_hash(name)
