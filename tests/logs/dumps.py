"""Flight-recorder dumps in the shape that torch writes."""

import pickle


def call(number, name="all_reduce", size=4, state="scheduled", group="0"):
    is_p2p = name.startswith(("send", "recv"))
    return {
        "pg_id": int(group),
        "process_group": (group, "default_pg" if group == "0" else "DATA"),
        "collective_seq_id": 0 if is_p2p else number,
        "p2p_seq_id": number if is_p2p else 0,
        "profiling_name": f"nccl:{name}",
        "time_created_ns": 1798375052536302698 + number,
        "input_sizes": [[size]],
        "input_dtypes": ["Float"],
        "output_sizes": [[size]],
        "output_dtypes": ["Float"],
        "state": state,
        "retired": state == "completed",
        "is_p2p": is_p2p,
    }


def dump(world_size, entries, finished=6, groups=()):
    groups = {"0": ("default_pg", list(range(world_size))), **dict(groups)}
    config, status = {}, {}
    for name, (description, ranks) in groups.items():
        config[name] = {"name": name, "desc": description, "ranks": str(ranks)}
        status[name] = {"last_completed_collective": finished if name == "0" else 2}
    return {"version": "2.10", "pg_config": config, "pg_status": status, "entries": entries}


def write_dumps(folder, dumps):
    for rank, each in enumerate(dumps):
        if each:
            (folder / f"nccl_trace_rank_{rank}").write_bytes(pickle.dumps(each, 2))
    return folder
