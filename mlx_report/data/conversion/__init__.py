"""Reading CSV, xlsx, Parquet, JSON and text files, and writing the copy of `check --write`."""
