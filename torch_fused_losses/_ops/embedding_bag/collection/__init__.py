"""Many tables in one call, with the kernels of one."""
