"""The system's ssh: its command line, its processes, tunnels and host lists."""
