import sys

from raytop.demo.command import serve

sys.exit(serve())
