"""Which job an id or an actor belongs to, and what to call a job that has no name."""

import re
from collections import defaultdict
from typing import DefaultDict, Dict, List, Optional, Sequence, Tuple

from raytop.model import Actor, Job

SUPERVISOR_PREFIX = "_ray_internal_job_actor_"
_LONGEST_NAME = 40


class JobNames:
    def __init__(self, labels: Dict[str, str]) -> None:
        self._labels = labels
        self._ids = {label: job_id for job_id, label in labels.items()}

    def label(self, job_id: Optional[str]) -> Optional[str]:
        return job_id and self._labels.get(job_id, job_id)

    def of_actor(self, actor: Actor) -> Tuple[Optional[str], Optional[str]]:
        """The job's id and label. Ray files every supervisor under the dashboard's own job."""
        label = submission_of(actor)
        return (self._ids.get(label), label) if label else (actor.job_id, self.label(actor.job_id))


def submission_of(actor: Actor) -> Optional[str]:
    """The id of the submission that this actor supervises, if it is a supervisor."""
    name = actor.name
    return name[len(SUPERVISOR_PREFIX) :] if name and name.startswith(SUPERVISOR_PREFIX) else None


def script_names(jobs: Sequence[Job]) -> Dict[str, str]:
    """A name for each plain driver, by label.

    Where several ran one script, all but the only running one get their number: `train.py#12`.
    """
    alike: DefaultDict[str, List[Job]] = defaultdict(list)
    for job in jobs:
        script = None if job.submission_id else _script(job.entrypoint or "")
        if script:
            alike[script].append(job)
    submitted = {job.submission_id for job in jobs}
    names = {}
    for script, drivers in alike.items():
        contenders = [job for job in drivers if job.active] or drivers
        plain = contenders[0] if len(contenders) == 1 and script not in submitted else None
        for job in drivers:
            names[job.label] = script if job is plain else f"{script}#{_number(job.label)}"
    return names


def _script(entrypoint: str) -> Optional[str]:
    """The file or the module that Python runs; else the program, as for an interactive shell."""
    words = [word.strip("'\"") for word in entrypoint.replace("(interactive_shell)", "").split()]
    if not words:
        return None
    script = words[0]
    if re.match(r"python[\d.]*$", script.rpartition("/")[2]):
        for before, word in zip(words, words[1:]):
            if word in ("-c", "-"):
                break
            if not word.startswith("-") and before not in ("-X", "-W"):
                script = word
                break
    return script.rstrip("/").rpartition("/")[2][-_LONGEST_NAME:] or None


def _number(job_id: str) -> int:
    """Ray counts its jobs, and writes the count with the lowest byte first."""
    return int("".join(reversed(re.findall("..?", job_id))), 16)
