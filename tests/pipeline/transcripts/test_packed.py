import bz2
import gzip
import lzma
import random
import tarfile

import pytest
import zstandard

from keepline.pipeline.transcripts.packed import unpack
from keepline.schemas.errors import KeeplineError

TEXT = random.Random(1).randbytes(150_000).hex().encode()
LIMIT = 10**6


def zstd_without_a_size(data):
    return zstandard.ZstdCompressor(write_content_size=False, write_checksum=True).compress(data)


def bzip(data):
    return bz2.compress(data, 1)


def xz(data):
    return lzma.compress(data, preset=0)


each_kind = pytest.mark.parametrize("pack", [gzip.compress, bzip, xz, zstandard.compress, zstd_without_a_size])


@each_kind
def test_several_frames_are_one_file(pack):
    assert unpack(pack(TEXT) + pack(b"") + pack(b"end"), LIMIT) == (TEXT + b"end", False)


@each_kind
def test_a_file_that_is_cut_short_gives_what_it_has_and_says_so(pack):
    content, is_cut = unpack(pack(TEXT)[:-5000], LIMIT)
    assert is_cut
    assert TEXT.startswith(content)
    assert len(content) > 100_000


@each_kind
def test_more_than_the_limit_is_refused(pack):
    assert len(unpack(pack(bytes(LIMIT)), LIMIT)[0]) == LIMIT
    with pytest.raises(KeeplineError, match="unpacked, the file is larger than the limit of 1,000,000"):
        unpack(pack(bytes(LIMIT + 1)), LIMIT)


@pytest.mark.parametrize("pack", [gzip.compress, bzip, xz, zstd_without_a_size])
def test_damage_is_an_error(pack):
    packed = pack(TEXT)
    with pytest.raises(KeeplineError, match="cannot be unpacked"):
        unpack(packed[:5000] + bytes(8) + packed[5008:], LIMIT)


def test_a_zstd_frame_that_is_to_be_skipped():
    assert unpack(b"\x50\x2a\x4d\x18\x02\0\0\0hi" + zstandard.compress(b"{}"), LIMIT) == (b"{}", False)


@pytest.mark.parametrize(
    ("content", "cause"),
    [(tarfile.TarInfo("a.jsonl").tobuf(), "a tar file"), (gzip.compress(b"{}"), "twice")],
    ids=range(2),
)
def test_what_is_no_text_inside_is_named(content, cause):
    with pytest.raises(KeeplineError, match=cause):
        unpack(gzip.compress(content), LIMIT)
