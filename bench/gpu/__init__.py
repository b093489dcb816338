"""`make gpu-check`: the laws, the waits and the speed on an accelerator, or on a stand-in for one."""
