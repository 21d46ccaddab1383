"""All ranks create the same HDF5 files, each at the same moment."""

import h5py
import horovod.tensorflow as hvd

hvd.init()
for number in range(300):
    hvd.allgather_object(0)
    with h5py.File(f"{number}.h5", "w") as file:
        file["numbers"] = [1, 2, 3]
