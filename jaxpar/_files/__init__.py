"""Files that are no part of a run: safe writes, downloads, archives and the cache."""
