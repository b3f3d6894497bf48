import os

# As the `chiasm` command sets it: services in one process must not spin on each other's cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
