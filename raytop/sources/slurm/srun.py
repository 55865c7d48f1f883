"""Job steps in place of ssh. A job may have only so many steps, so each is long-lived."""

from typing import Dict, List, NamedTuple, Sequence, Tuple

from raytop.sources.hosts.channels import Channel
from raytop.sources.hosts.probe_script import COMMAND
from raytop.sources.slurm.details import Details
from raytop.sources.slurm.site import Site, environment
from raytop.sources.slurm.squeue import Component, SlurmJob

_HAS_OVERLAP = (20, 11)  # before, steps shared CPUs unasked
_SHARES_EVERYTHING = (22, 5)  # before, --overlap shared only CPUs


class StepCommand(NamedTuple):
    argv: List[str]
    hosts: List[str]  # it runs one task on each


class Steps(NamedTuple):
    """Makes the srun commands that run beside a job's own steps."""

    site: Site
    job: SlurmJob
    details: Details

    @property
    def shares_gpus(self) -> bool:
        """Whether a step of ours can have the job's GPUs without keeping them from the user's."""
        return self.details.release is not None and self.details.release >= _SHARES_EVERYTHING

    def commands(self, hosts: Sequence[str], *words: str, gpus: bool = False) -> List[StepCommand]:
        """As few steps as will run `words` on those of `hosts` that are the job's.

        A step lies within one component of a heterogeneous job, since srun copies its input to
        the first only. With `gpus`, it also has the same number of them on each of its nodes.
        """
        groups: Dict[Tuple[int, Tuple[str, ...]], List[str]] = {}
        wanted = set(hosts)
        for index, component in enumerate(self.job.components):
            for host in component.hosts:
                if host in wanted:
                    wanted.remove(host)
                    flags = self._gpu_flags(component, host) if gpus else ("--gres=none",)
                    groups.setdefault((index, flags), []).append(host)
        return [
            StepCommand(self._command(index, nodes, *flags, *words), nodes)
            for (index, flags), nodes in groups.items()
        ]

    def probe_channels(self, hosts: Sequence[str]) -> List[Channel]:
        """For the hosts that ssh cannot reach."""
        commands = self.commands(hosts, "--label", *COMMAND, gpus=True)
        return [Channel(each.argv, each.hosts, env=environment()) for each in commands]

    def _gpu_flags(self, component: Component, host: str) -> Tuple[str, ...]:
        if not self.shares_gpus:
            return ("--gres=none",)
        count = self.details.gpus.get(host)
        if not count or component.number in self.details.asked_per_node:
            return ()  # the step inherits the job's request
        # Inherited, --gpus-per-task would give our one task too few, and --exclusive none.
        return (f"--gpus-per-node={count}",)

    def _command(self, component: int, hosts: List[str], *rest: str) -> List[str]:
        words = ["srun", f"--jobid={self.job.number}", "--job-name=raytop", "--quiet"]
        if len(self.job.components) > 1:
            words.append(f"--het-group={component}")
        if (self.details.release or _HAS_OVERLAP) >= _HAS_OVERLAP:
            words.append("--overlap")
        if not self.shares_gpus:
            words.append("--mem=0")  # takes none of the job's memory from its own steps
        words += [f"--nodes={len(hosts)}", f"--ntasks={len(hosts)}", "--ntasks-per-node=1"]
        words += [f"--nodelist={','.join(hosts)}", "--mpi=none", "--chdir=/"]
        # No task's end takes down the others.
        words += ["--no-kill", "--kill-on-bad-exit=0", "--wait=0"]
        return self.site.command([*words, *rest])
