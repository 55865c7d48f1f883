"""The user's ended jobs, from Slurm's accounting, which keeps them after the controller forgets."""

import re
import shlex
from typing import Dict, List, Optional, Tuple

from raytop.errors import Problem
from raytop.sources.slurm import squeue
from raytop.sources.slurm.site import Site
from raytop.sources.slurm.squeue import Component, SlurmJob
from raytop.text import clean

# The name comes last, since it may hold the separator.
_FIELDS = "User,JobIDRaw,JobID,State,ExitCode,Start,End,NodeList,WorkDir,JobName"
# An older sacct refuses the fields that it does not know. --helpformat asks no server.
_SCRIPT = """
export SLURM_BITSTR_LEN=0
command -v sacct >/dev/null || exit 127
known=$(sacct --helpformat) newer=
for field in StdOut StdErr Restarts SLUID; do
    echo "$known" | grep -qw $field && newer=$newer$field,
done
echo "@newer|$newer"
sacct --version
exec sacct --noheader --allocations --parsable2 --user="$me" {which} --format=${{newer}}{fields}
"""
# Up to this release sacct takes 128 off an exit code, so a shell's 137 (SIGKILL) reads 9.
_LAST_TO_CUT_CODES = (25, 5)
_CUT_CODES = {"9:0": "137:0", "11:0": "139:0", "15:0": "143:0"}


def list_ended(site: Site, wanted: str, since_s: float, timeout_s: float) -> List[SlurmJob]:
    """The job or array with that id; or else those of `since_s`, with that name if there is one.

    A single request. Raises Problem where there is no accounting.
    """
    which = f"--starttime=now-{since_s:.0f}seconds"
    if squeue.is_id(wanted):
        which = f"--jobs={wanted.partition('+')[0]}"
    elif wanted:
        which += f" --name={shlex.quote(wanted)}"
    answer = site.shell(
        _SCRIPT.format(which=which, fields=_FIELDS), timeout_s, "Slurm's accounting"
    )
    if answer.status == 127 or "storage is disabled" in "".join(answer.said):
        raise Problem("accounting is off here, so Slurm keeps no record of how a job ended")
    if answer.status:
        raise Problem(f"sacct failed ({(answer.said or [f'exit status {answer.status}'])[-1]})")
    names = ("".join(answer.marked("@newer|")) + _FIELDS).split(",")
    rows = (dict(zip(names, line.split("|", len(names) - 1))) for line in answer.lines)
    by_number = {row["JobIDRaw"]: row for row in rows if len(row) == len(names)}
    version = release("\n".join(answer.lines))
    codes = _CUT_CODES if version and version <= _LAST_TO_CUT_CODES else {}
    jobs = [_job(row, codes) for number, row in by_number.items() if squeue.is_number(number)]
    return [job for job in squeue.joined(jobs) if job.over]


def release(text: str) -> Optional[Tuple[int, int]]:
    """From what a Slurm command prints for --version."""
    found = re.search(r"^slurm\S* (\d{1,4})\.(\d{1,4})", text, re.M)
    return (int(found.group(1)), int(found.group(2))) if found else None


def _job(row: Dict[str, str], true_codes: Dict[str, str]) -> SlurmJob:
    nodes = clean(row["NodeList"])
    return SlurmJob(
        clean(row["JobID"]),
        (Component(row["JobIDRaw"], "" if nodes.startswith("None") else nodes),),
        clean(row["State"]).partition(" ")[0],  # as in `CANCELLED by 1000`
        clean(row["JobName"]),
        user=clean(row["User"]),
        start_time=squeue.moment(row["Start"]),
        end_time=squeue.moment(row["End"]),
        record={**row, "ExitCode": true_codes.get(row["ExitCode"], row["ExitCode"])},
    )
