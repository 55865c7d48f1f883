"""Make a recording small enough to commit: `python -m tests.system.lab.trim FROM TO`."""

import base64
import gzip
import json
import re
import sys
from pathlib import Path

from tests.support.replay import DASHBOARD, read_body, read_index

UNUSED = re.compile(r"/api/v0/(actors$|jobs|workers|tasks/summarize|cluster_events)")
# A pickle, which holds the paths of the machine that made it. raytop never reads it.
PICKLE = re.compile(r'("serialized_?[eE]xception": ")[^"]+')
# Ray's processes overwrite their arguments, which leaves thousands of empty ones.
PADDING = re.compile(r'(, ""){4,}')


def trimmed(body):
    body = PICKLE.sub(r"\g<1>" + base64.b64encode(b"left out").decode(), body)
    return PADDING.sub(', ""' * 3, body)


def trim(source, target):
    Path(target).mkdir(parents=True)
    index = {}
    for url, entry in read_index(source).items():
        if "file" in entry and not UNUSED.match(url.replace(DASHBOARD, "")):
            index[url] = {**entry, "file": entry["file"] + ".gz"}
            with gzip.GzipFile(str(Path(target, index[url]["file"])), "wb", mtime=0) as file:
                file.write(trimmed(read_body(source, entry)).encode())
    Path(target, "index.json").write_text(json.dumps(index, indent=1) + "\n")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    trim(*sys.argv[1:])
