"""ddp.py's plain actors under Hydra, which rewrites the traceback: `ddp_hydra.py +mode=raise`."""

import ddp
import hydra


@hydra.main(version_base=None)
def main(config):
    ddp.main(config.mode, bare=True)


main()
