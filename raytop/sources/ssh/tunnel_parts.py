"""Goes once sources/slurm has switched."""

from raytop.sources.ssh.command import command as ssh_command

__all__ = ["ssh_command"]
