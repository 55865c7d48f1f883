from setuptools import setup

# Not in setup.cfg, where the setuptools of RHEL 8 would refuse it.
setup(data_files=[("share/man/man1", ["docs/raytop.1"])])
