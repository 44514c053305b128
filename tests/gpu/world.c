/* Make and end a real communicator of all ranks, and a stream. The launcher limits every wait. */
#include <sched.h>

#include <nccl.h>

const int id_bytes = sizeof(ncclUniqueId);

/* The outcome of a call that returned `status`, which a non-blocking communicator gives later. */
static ncclResult_t outcome(ncclComm_t world, ncclResult_t status)
{
  while (status == ncclInProgress) {
    ncclResult_t asked = ncclCommGetAsyncError(world, &status);
    if (asked != ncclSuccess) return asked;
    sched_yield();
  }
  return status;
}

ncclResult_t join_world(const ncclUniqueId *id, int rank, int ranks, int blocking,
    ncclComm_t *world, cudaStream_t *stream)
{
  if (cudaSetDevice(0) != cudaSuccess || cudaStreamCreate(stream) != cudaSuccess)
    return ncclUnhandledCudaError;
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = blocking;
  ncclResult_t status = ncclCommInitRankConfig(world, ranks, *id, rank, &config);
  return outcome(*world, status);
}

ncclResult_t leave_world(ncclComm_t world, cudaStream_t stream)
{
  ncclResult_t status = outcome(world, ncclCommFinalize(world));
  if (status == ncclSuccess) status = ncclCommDestroy(world);
  if (status != ncclSuccess && status != ncclInProgress) return status;
  return cudaStreamDestroy(stream) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError;
}
