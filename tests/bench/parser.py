"""Our Prometheus parser against prometheus_client's."""

import statistics
import time

from prometheus_client.parser import text_string_to_metric_families

from raytop.sources.prometheus import Parser
from raytop.sources.ray.metrics import WANTED
from tests.bench.measure import RECORDING, against, at_least
from tests.support.replay import read_body, read_index

SCRAPES = {"a GPU node": "127.0.0.12:8082", "the head": "127.0.0.10:8080"}


def theirs(body):
    return [
        sample
        for family in text_string_to_metric_families(body.decode())
        for sample in family.samples
    ]


def seconds(parse, body):
    started = time.process_time()
    parse(body)
    return time.process_time() - started


def scrapes():
    """Parsing Ray's real scrapes: the series that raytop wants, and all of them."""
    wanted, everything = Parser(WANTED).parse, Parser().parse
    for node, address in SCRAPES.items():
        body = read_body(RECORDING, read_index(RECORDING)[f"http://{address}/metrics"]).encode()
        expected = theirs(body)
        counts = len(expected), sum(sample.name.startswith(WANTED) for sample in expected)
        if (len(everything(body).samples), len(wanted(body).samples)) != counts:
            raise RuntimeError("the parsers found different samples")
        turns = [
            [seconds(parse, body) for parse in (wanted, everything, theirs)] for _ in range(21)
        ]
        wanted_s, all_s, theirs_s = map(statistics.median, zip(*turns))
        work = f"prometheus_client / ours, {node}"
        evidence = f"{against(wanted_s, theirs_s)}; {counts[1]} samples"
        yield at_least(f"{work}: wanted", theirs_s / wanted_s, 30, "x", evidence)
        evidence = f"{against(all_s, theirs_s)}; {counts[0]:,} samples, {len(body) // 1000} KB"
        yield at_least(f"{work}: all", theirs_s / all_s, 4, "x", evidence)
