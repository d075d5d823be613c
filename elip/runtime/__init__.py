"""Running on a machine: devices, processes, memory, progress and plug-ins."""
