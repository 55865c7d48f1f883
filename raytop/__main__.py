from raytop.cli import run

run()
