"""Prints the types that DuckDB and pandas see in a Parquet file, and the rows of a query."""

import json
import sys

import duckdb
import pandas

file, sql = sys.argv[1:]
table = duckdb.read_parquet(file)
frame = pandas.read_parquet(file)
rows = duckdb.sql(sql).df().to_json(orient="values", date_format="iso")
seen = {
    "duckdb": dict(zip(table.columns, map(str, table.types), strict=True)),
    "pandas": {name: str(kind) for name, kind in frame.dtypes.items()},
    "rows": json.loads(rows),
}
print(json.dumps(seen))
