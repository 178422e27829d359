"""Files of records, read in place a block at a time."""

from jaxpar.data._shards._source import shards
