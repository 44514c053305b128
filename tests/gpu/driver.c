/* Appended to a plan's C: copy a rank's operands to the device, run, and copy the results back. */
#include <string.h>

typedef struct {
  void *host;
  size_t bytes;
} array;

/* Copy each array to or from its device buffer. The bytes pass through memory from calloc, since
 * the tests' stand-in for CUDA accepts no other. */
static ncclResult_t copy_arrays(int count, const array *arrays, void *const *buffers,
    enum cudaMemcpyKind kind, cudaStream_t stream)
{
  int up = kind == cudaMemcpyHostToDevice;
  for (int i = 0; i < count; i++) {
    size_t bytes = arrays[i].bytes;
    void *staged = calloc(1, bytes);
    if (!staged) return ncclSystemError;
    if (up) memcpy(staged, arrays[i].host, bytes);
    CUDA(cudaMemcpyAsync(up ? buffers[i] : staged, up ? staged : buffers[i], bytes, kind, stream));
    CUDA(cudaStreamSynchronize(stream));
    if (!up) memcpy(arrays[i].host, staged, bytes);
    free(staged);
  }
  return ncclSuccess;
}

/* `arrays` has the operand of each site, and then room for each result. With `in_steps`, this calls
 * _init, _run twice and _destroy. After an error the process ends, so nothing is freed. */
ncclResult_t drive(ncclComm_t world, cudaStream_t stream, int in_steps, int sites,
    const array *arrays)
{
  void *buffers[2 * sites];
  const void *const *operands = (const void *const *)buffers;
  void *const *results = buffers + sites;
  for (int i = 0; i < 2 * sites; i++) CUDA(cudaMalloc(&buffers[i], arrays[i].bytes));

  /* The results are overwritten too, so that none can be left from an earlier run. */
  TRY(copy_arrays(2 * sites, arrays, buffers, cudaMemcpyHostToDevice, stream));
  if (in_steps) {
    run_plan_state *state;
    TRY(run_plan_init(world, 0, &state));
    TRY(run_plan_run(state, operands, results, stream));
    TRY(copy_arrays(2 * sites, arrays, buffers, cudaMemcpyHostToDevice, stream));
    TRY(run_plan_run(state, operands, results, stream));
    TRY(run_plan_destroy(state));
  } else {
    TRY(run_plan(world, operands, results, stream));
  }

  TRY(copy_arrays(sites, arrays + sites, results, cudaMemcpyDeviceToHost, stream));
  for (int i = 0; i < 2 * sites; i++) CUDA(cudaFree(buffers[i]));
  return ncclSuccess;
}
