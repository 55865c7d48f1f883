"""Job steps in place of ssh. A job may have only so many steps, so each is long-lived."""

from typing import List, NamedTuple, Sequence, Tuple

from raytop.sources.hosts.channels import Channel
from raytop.sources.hosts.probe_script import COMMAND
from raytop.sources.slurm.details import Details
from raytop.sources.slurm.site import Site, environment
from raytop.sources.slurm.squeue import Component, SlurmJob

_HAS_OVERLAP = (20, 11)  # before, steps shared CPUs unasked
_SHARES_EVERYTHING = (22, 5)  # before, --overlap shared only CPUs
_MOST_APART = 8  # nodes with a step of their own

_Group = Tuple[List[str], List[str]]  # nodes, and srun's flags for their GPUs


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
        the first only. With `gpus`, each task gets the job's GPUs on its node.
        """
        commands, wanted = [], set(hosts)
        for index, component in enumerate(self.job.components):
            nodes = [host for host in component.hosts if host in wanted]
            wanted.difference_update(nodes)
            groups: List[_Group] = [(nodes, ["--gres=none"])]
            if gpus and self.shares_gpus:
                groups = self._by_gpus(component, nodes)
            for group, flags in groups:
                if group:
                    commands.append(StepCommand(self._command(index, group, *flags, *words), group))
        return commands

    def probe_channels(self, hosts: Sequence[str]) -> List[Channel]:
        """For the hosts that ssh cannot reach."""
        commands = self.commands(hosts, "--label", *COMMAND, gpus=True)
        return [Channel(each.argv, each.hosts, env=environment()) for each in commands]

    def _by_gpus(self, component: Component, nodes: List[str]) -> List[_Group]:
        """Inherited, --gpus-per-task would give our one task too few GPUs, and --exclusive none."""
        counts = {host: len(self.details.gpus.get(host, ())) for host in component.hosts}
        if not nodes or not any(counts.values()) or component.number in self.details.asked_per_node:
            return [(nodes, [])]  # the step inherits the job's request
        fewest = min(counts.values())
        flag = f"--gpus-per-node={fewest}" if fewest else "--gres=none"
        groups = [([host for host in nodes if counts[host] == fewest], [flag])]
        # Slurm refuses more by the node, and spreads a total over several nodes as it likes.
        fuller = [host for host in nodes if counts[host] > fewest]
        parts = [[host] for host in fuller] if len(fuller) <= _MOST_APART else [fuller]
        return groups + [(part, [f"--gpus={sum(counts[host] for host in part)}"]) for part in parts]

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
