"""Fetches these URLs of the lab all at once, and decodes nothing: the time that is Ray's own."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import urllib3

urls = sys.argv[1:]
headers = {"Authorization": f"Bearer {os.environ.get('RAY_AUTH_TOKEN')}", "Accept-Encoding": "gzip"}
pools = urllib3.PoolManager(maxsize=len(urls), headers=headers)
with ThreadPoolExecutor(len(urls)) as threads:
    statuses = set(threads.map(lambda url: pools.request("GET", url).status, urls))
os._exit(statuses != {200})
