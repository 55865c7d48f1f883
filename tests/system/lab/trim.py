"""Make a recording small enough to commit: `python -m tests.system.lab.trim FROM TO`."""

import base64
import gzip
import json
import re
import sys
from pathlib import Path

from tests.support.replay import DASHBOARD, read_body, read_extra, read_index

UNUSED = re.compile(r"/api/v0/(actors$|jobs|tasks/summarize|cluster_events)")
# A pickle, which holds the paths of the machine that made it. raytop never reads it.
PICKLE = re.compile(r'("serialized_?[eE]xception": ")[^"]+')
# Ray's processes overwrite their arguments, which leaves thousands of empty ones.
PADDING = re.compile(r'(, ""){4,}')
# Most of a scrape. The recordings without logs keep it, for the parser's tests and benchmarks.
UNREAD_SERIES = re.compile(
    r"^(# \w+ )?(\w+_bucket\b|(?!ray_(node|train|data|serve|object|spill))\w).*\n", re.M
)


def trimmed(body):
    body = PICKLE.sub(r"\g<1>" + base64.b64encode(b"left out").decode(), body)
    return PADDING.sub(', ""' * 3, body)


def write(path, text):
    with gzip.GzipFile(str(path), "wb", mtime=0) as file:
        file.write(text.encode())


def trim(source, target):
    Path(target).mkdir(parents=True)
    logs, index = read_extra(source, "logs"), {}
    for url, entry in read_index(source).items():
        if "file" not in entry or UNUSED.match(url.replace(DASHBOARD, "")):
            continue
        body = trimmed(read_body(source, entry))
        if logs and url.endswith("/metrics"):
            body = UNREAD_SERIES.sub("", body)
        index[url] = {**entry, "file": entry["file"] + ".gz"}
        write(Path(target, index[url]["file"]), body)
    Path(target, "index.json").write_text(json.dumps(index, indent=1) + "\n")
    if logs:
        for name in ("logs", "truth"):
            write(Path(target, f"{name}.json.gz"), json.dumps(read_extra(source, name)))


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    trim(*sys.argv[1:])
