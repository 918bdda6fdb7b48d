import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait

from keepline.pipeline.store.files import StoreFiles
from keepline.pipeline.store.reader import Store
from keepline.pipeline.store.tables import VERSION_KEY

GROW = """
import pathlib, sys
from keepline.pipeline.store.files import StoreFiles
with StoreFiles(pathlib.Path(sys.argv[1]), write=True, max_bytes=1 << 30) as files, files.write() as txn:
    txn.put(b"large", bytes(4 << 20), db=files.tables.payloads)
"""


def test_a_reader_follows_a_raised_max_bytes_without_breaking_a_read_in_another_thread(tmp_path):
    StoreFiles(tmp_path, write=True, max_bytes=1 << 20).close()
    with StoreFiles(tmp_path, write=False, max_bytes=1 << 20) as files, ThreadPoolExecutor() as threads:
        with files.read() as earlier:
            subprocess.run([sys.executable, "-P", "-c", GROW, tmp_path], check=True)
            later = threads.submit(Store(files).progress)
            wait([later], timeout=0.3)
            assert earlier.get(VERSION_KEY, db=files.tables.meta)
        assert later.result().store_id
        with files.read() as txn:
            assert len(txn.get(b"large", db=files.tables.payloads)) == 4 << 20
