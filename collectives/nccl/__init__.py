"""From a JAX function to the NCCL calls that it needs: as a plan, as C, and as a simulation.

Nothing here needs a GPU or NCCL.
"""

from collectives.nccl import schedules
from collectives.nccl._call import Call, Communicator, Site
from collectives.nccl._findings import Unseen
from collectives.nccl._plan import Plan, plan
from collectives.nccl.schedules import Network

__all__ = ["Call", "Communicator", "Network", "Plan", "Site", "Unseen", "plan", "schedules"]
