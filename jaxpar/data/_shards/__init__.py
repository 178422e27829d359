"""Files of records, read in place a block at a time."""
