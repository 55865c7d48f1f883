"""Which job an id or an actor belongs to."""

from typing import Dict, Optional, Tuple

from raytop.model import Actor

SUPERVISOR_PREFIX = "_ray_internal_job_actor_"


class JobNames:
    def __init__(self, labels: Dict[Optional[str], str]) -> None:
        self._labels = labels
        self._ids = {label: job_id for job_id, label in labels.items()}

    def label(self, job_id: Optional[str]) -> Optional[str]:
        return job_id and self._labels.get(job_id, job_id)

    def of_actor(self, actor: Actor) -> Tuple[Optional[str], Optional[str]]:
        """The job's id and label. Ray files every supervisor under the dashboard's own job."""
        if actor.name and actor.name.startswith(SUPERVISOR_PREFIX):
            label = actor.name[len(SUPERVISOR_PREFIX) :]
            return self._ids.get(label), label
        return actor.job_id, self.label(actor.job_id)
