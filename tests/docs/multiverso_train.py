"""The old_script.py of the manual, which knows nothing of psvar."""

import sys

import multiverso as mv

mv.init()
table = mv.ArrayTableHandler(1)
table.add([mv.worker_id() + 1])
mv.barrier()
if mv.is_master_worker():
    print(table.get().tolist(), sys.argv[1:])
mv.shutdown()
