"""Locks and removes files that are open or mapped."""

import shutil
from pathlib import Path

import numpy as np

from foveal.engine.store.folder import Folder, Segment
from foveal.errors import FovealError
from foveal.formats import PREFIX
from foveal.host import tensorfile
from foveal.loading.prepared.folder import PreparedFolder
from foveal.tools.lock import RunLock

# A prepared model's read-only files can be removed.
(entry,) = PreparedFolder().entries()
shutil.copytree(entry.path, "copy")
PreparedFolder().remove(Path("copy"))
assert not Path("copy").exists()

# Eviction passes over a segment that is open.
store = Folder("other")
store.create()
held, idle = (Segment(key, 0, 1, 0, "0", "1") for key in "ab")
for segment in held, idle:
    tensorfile.write(store.file(segment), PREFIX, {}, {"x": np.arange(9)}, durable=True)
with tensorfile.read(store.file(held), PREFIX) as file:
    store.evict(0, keep=())
    assert file["x"].tolist() == list(range(9))
assert store.segments() == [held]

# One run at a time holds a folder.
lock = RunLock(store.path)
try:
    RunLock(store.path)
except FovealError:
    lock.close()
    RunLock(store.path).close()
    print("done")
