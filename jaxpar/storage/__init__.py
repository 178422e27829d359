"""Every file that jaxpar reads or writes, on a disk, in a bucket or behind an HTTP address.

Other packages hold a `Location` and never ask what kind it is. Each of these exists once:

- `_location.py`: the listing, ranged reads, and writes that are atomic and can be fenced off.
- `_stores.py`: the back ends, with their credentials and endpoints.
- `_requests.py`: the retry loop, and the HTTP client.
- `_claim.py`: the lock on a folder, which is a lease where the file system has no locks.
- `_writing.py`: the atomic write of a local file, temporary folders and digests.
- `_log.py`: files that grow. `_fetch.py`: the cache, with downloads and unpacked archives.

To add a back end, such as `az://`, write a subclass of `Store` in `_stores.py` and give it a row in `STORES` there.
Runs, predictions, exports and shards then all take its addresses. tests/storage/test_stores.py adds `mem://` in this
way. If obstore has a client for the back end, subclass `Bucket` instead, which needs only `connect`.
"""

from jaxpar.storage._claim import claimed
from jaxpar.storage._fetch import build_once, cache_folder, fetch
from jaxpar.storage._location import Confirm, Location, writing
from jaxpar.storage._log import Log, Position
from jaxpar.storage._requests import for_each
from jaxpar.storage._stores import BucketError, Entry
from jaxpar.storage._writing import (
    PathLike,
    crc32,
    digest,
    jsonable,
    parse_versioned,
    replacing,
    scratch_folder,
    strict_json,
    write_atomically,
)
