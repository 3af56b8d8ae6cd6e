"""Time and peak memory of `callgrove data check` on 100,000 and on a million rows.

python benchmarks/data_scale.py [--kind jsonl|json|csv|parquet]
"""

import argparse
import csv
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

SCHEMA = {"type": "object", "properties": {"order": {"type": "integer"}}, "required": ["order"]}
TOOLS = [
    {"name": name, "description": "For an order.", "parameters": SCHEMA}
    for name in ("track", "cancel")
]


def rows(count: int) -> Iterator[dict[str, Any]]:
    for n in range(count):
        messages = [{"role": "user", "content": f"Where is my order {n}? It was due on Monday."}]
        answer = [{"name": "track", "arguments": {"order": n}}]
        yield {"id": f"task-{n}", "messages": messages, "tools": TOOLS, "answer": answer}


def write(file: Path, count: int, kind: str) -> None:
    if kind == "parquet":
        import pyarrow as pa
        from pyarrow import parquet

        pending = rows(count)
        with parquet.ParquetWriter(file, pa.Table.from_pylist(list(rows(1))).schema) as writer:
            while batch := list(islice(pending, 50_000)):
                writer.write_table(pa.Table.from_pylist(batch))
        return
    with file.open("w", newline="") as stream:
        if kind == "csv":
            table = csv.writer(stream)
            table.writerow(next(rows(1)))
            table.writerows(
                [name, *map(json.dumps, rest)] for name, *rest in map(dict.values, rows(count))
            )
        elif kind == "json":  # One array, on one line.
            stream.writelines(
                f"{',' if n else '['}{json.dumps(row)}" for n, row in enumerate(rows(count))
            )
            stream.write("]")
        else:
            stream.writelines(f"{json.dumps(row)}\n" for row in rows(count))


def measure(count: int, kind: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        write(file := Path(scratch, f"tasks.{kind}"), count, kind)
        command = [sys.executable, "-m", "callgrove", "data", "check", str(file), "--json"]
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL)
        report = json.load(process.stdout)
        usage = os.wait4(process.pid, 0)[2]
        assert (report["rows"], report["problems"], bool(report["tokens"])) == (count, [], True)
        unit = 1 if sys.platform == "darwin" else 1024
        sizes = {"file_gb": file.stat().st_size / 1e9, "rss_gb": usage.ru_maxrss * unit / 1e9}
        figures = {"seconds": time.perf_counter() - started, **sizes}
        return {"rows": count, **{key: round(value, 2) for key, value in figures.items()}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kind", choices=("jsonl", "json", "csv", "parquet"), default="jsonl")
    kind = parser.parse_args().kind
    small, large = (measure(count, kind) for count in (100_000, 1_000_000))
    ratio = round(large["seconds"] / small["seconds"], 1)
    print(json.dumps({"kind": kind, "ratio": ratio, "small": small, "large": large}))


if __name__ == "__main__":
    main()
