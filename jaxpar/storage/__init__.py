"""Files that are no part of a run: safe writes, downloads, archives and the cache."""

from jaxpar.storage._bucket import SCHEMES, BucketError
from jaxpar.storage._claim import Confirm, claimed
from jaxpar.storage._fetch import fetch
from jaxpar.storage._location import InBucket, Location, OnDisk, for_each, writing
from jaxpar.storage._log import Log, Position
from jaxpar.storage._once import build_once, cache_folder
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
