/* Written by collectives.nccl. Link with -lnccl -lcudart -lm.
 *
 * A collective whose peer has died never ends, and a CUDA call that waits for the device (a
 * synchronisation, cudaFree, a copy to the host) would then never return. So each NCCL call is
 * polled to its end, or aborted, before the next call of any kind is made. */
#ifndef _POSIX_C_SOURCE
#define _POSIX_C_SOURCE 200809L
#endif
#include <math.h>
#include <sched.h>
#include <stdlib.h>
#include <time.h>

#include <nccl.h>

/* How long one wait may last, unless the caller says otherwise. A wait includes the time by which
 * the slowest rank is late, so the default is generous. */
#ifndef PLAN_TIMEOUT_SECONDS
#define PLAN_TIMEOUT_SECONDS 300
#endif

#define TRY(call) do { ncclResult_t r_ = (call); if (r_ != ncclSuccess) return r_; } while (0)
#define CUDA(call) TRY((call) == cudaSuccess ? ncclSuccess : ncclUnhandledCudaError)
/* A call inside a group, which has to be closed even if the call fails. */
#define GROUPED(call) \
  do { \
    ncclResult_t r_ = accepted(call); \
    if (r_ != ncclSuccess) { ncclGroupEnd(); return r_; } \
  } while (0)

/* All that one rank holds for a plan. */
typedef struct {
  ncclComm_t world;     /* The caller's communicator, which is the caller's to abort. */
  ncclComm_t *comms;    /* The communicators split from the world. */
  int made;             /* How many of those exist. */
  ncclComm_t current;   /* The one that was used last, and so may have a kernel running. */
  ncclComm_t arriving;  /* Where NCCL puts the result of a split, perhaps from another thread. */
  int split_unfinished; /* Whether a split was given up while NCCL was still working on it. */
  double timeout;       /* The seconds that one wait may last. */
  ncclResult_t error;   /* The first failure, after which there are no communicators. */
  cudaStream_t stream;
  void *owned[2];       /* The last two device buffers allocated, the older one first. */
  unsigned char *host;  /* The buffer that local steps work on. */
  size_t bytes;         /* The size of the host buffer. */
} workspace;

/* ncclInProgress is no failure: a non-blocking communicator has taken the call on. */
static ncclResult_t accepted(ncclResult_t status)
{
  return status == ncclInProgress ? ncclSuccess : status;
}

static double clock_seconds(void)
{
  struct timespec now;
#ifdef CLOCK_MONOTONIC
  clock_gettime(CLOCK_MONOTONIC, &now);
#else /* Strict C has only the time of day, which may be reset during a wait. */
  timespec_get(&now, TIME_UTC);
#endif
  return now.tv_sec + 1e-9 * now.tv_nsec;
}

/* Return the communicator's error, if it has one. Set `busy` if it is still working on a call. */
static ncclResult_t check_communicator(ncclComm_t comm, int *busy)
{
  ncclResult_t state;
  TRY(ncclCommGetAsyncError(comm, &state));
  *busy |= state == ncclInProgress;
  return accepted(state);
}

/* Wait until no communicator is working on a call and, if asked, until the stream is empty. */
static ncclResult_t poll_until_idle(workspace *w, int stream_too)
{
  for (double deadline = clock_seconds() + w->timeout;; sched_yield()) {
    /* Read the clock first, so that a process that was paused looks again before it gives up. */
    int late = clock_seconds() > deadline;
    /* Ask the communicators last, since an error can be what ended a kernel. */
    cudaError_t queried = stream_too ? cudaStreamQuery(w->stream) : cudaSuccess;
    int busy = queried == cudaErrorNotReady;
    if (!busy) CUDA(queried);
    if (w->world) TRY(check_communicator(w->world, &busy));
    for (int i = 0; i < w->made; i++) TRY(check_communicator(w->comms[i], &busy));
    if (!busy) return ncclSuccess;
    if (late) return ncclRemoteError;
  }
}

/* Wait for the part of an NCCL call that runs on the host. `status` is what the call returned. */
static ncclResult_t await_call(workspace *w, ncclResult_t status)
{
  TRY(accepted(status));
  return poll_until_idle(w, 0);
}

static ncclResult_t await_stream(workspace *w) { return poll_until_idle(w, 1); }

/* Free the buffers of the current site. The stream must be empty. */
static ncclResult_t release(workspace *w)
{
  int failed = 0;
  for (int i = 0; i < 2; i++) {
    if (w->owned[i]) failed |= cudaFree(w->owned[i]) != cudaSuccess;
    w->owned[i] = NULL;
  }
  free(w->host);
  w->host = NULL;
  return failed ? ncclUnhandledCudaError : ncclSuccess;
}

/* Return `status`. If it is a failure, first abort the communicators and free the buffers. */
static ncclResult_t abort_on_failure(workspace *w, ncclResult_t status)
{
  if (status == ncclSuccess) return status;
  /* An abort frees device memory, so it would wait for a stuck kernel of another communicator.
   * If the world has `splitShare`, these share its abort flag, and so stop its kernels too. */
  if (w->current) ncclCommAbort(w->current);
  for (int i = 0; i < w->made; i++)
    if (w->comms[i] != w->current) ncclCommAbort(w->comms[i]);
  w->made = 0;
  w->current = w->world = NULL;
  /* Aborted kernels end at once. If the device hangs even so, lose its buffers rather than wait. */
  if ((w->owned[0] || w->owned[1]) && await_stream(w) == ncclRemoteError)
    w->owned[0] = w->owned[1] = NULL;
  release(w);
  return w->error = status;
}

/* ncclCommDestroy may wait for peers, unless the communicator has been finalised. */
static ncclResult_t destroy_communicators(workspace *w)
{
  /* The caller may have ended the world already. */
  w->current = w->world = NULL;
  while (w->made) {
    TRY(await_call(w, ncclCommFinalize(w->comms[w->made - 1])));
    TRY(accepted(ncclCommDestroy(w->comms[--w->made])));
  }
  return ncclSuccess;
}

/* -- split_world -- */
/* Make the next communicator. It is non-blocking even if the world is not, since a blocking one
 * waits for its peers inside its first collective, where no deadline can reach it. */
static ncclResult_t split_world(workspace *w, int color, int key)
{
  ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
  config.blocking = 0;
  /* NCCL lets this variable overrule the setting, and the deadline could then not be kept. */
  const char *forced = getenv("NCCL_COMM_BLOCKING");
  if (forced && strtol(forced, NULL, 0) == 1 && isfinite(w->timeout)) return ncclInvalidUsage;
  TRY(accepted(ncclCommSplit(w->world, color, key, &w->arriving, &config)));
  ncclResult_t status = poll_until_idle(w, 0);
  if (status != ncclSuccess) check_communicator(w->world, &w->split_unfinished);
  if (w->arriving) {
    w->comms[w->made++] = w->arriving;
    w->arriving = NULL;
    w->split_unfinished = 0;
  } else if (status == ncclSuccess) {
    status = ncclInternalError;
  }
  return await_call(w, status);
}

/* -- use_communicator -- */
/* Make `comm` the current communicator, and give this rank's place in it. */
static ncclResult_t use_communicator(workspace *w, ncclComm_t comm, int *rank, int *size)
{
  w->current = comm;
  TRY(ncclCommUserRank(comm, rank));
  return ncclCommCount(comm, size);
}

/* -- await_collective -- */
/* An empty stream means nothing until the communicator has put its kernel there. */
static ncclResult_t await_collective(workspace *w, ncclResult_t status)
{
  TRY(await_call(w, status));
  return await_stream(w);
}

/* -- allocate -- */
/* A call reads one device buffer and writes another, so only the last two are kept. */
static ncclResult_t allocate(workspace *w, size_t bytes, char **buffer)
{
  void *oldest = w->owned[0], *fresh;
  w->owned[0] = w->owned[1];
  w->owned[1] = NULL;
  if (oldest) CUDA(cudaFree(oldest));
  CUDA(cudaMalloc(&fresh, bytes));
  *buffer = w->owned[1] = fresh;
  return ncclSuccess;
}

/* -- replace -- */
/* Start a zeroed host buffer. The caller frees the old one. */
static ncclResult_t replace(workspace *w, size_t bytes, unsigned char **old)
{
  unsigned char *fresh = calloc(bytes, 1);
  if (!fresh) return ncclSystemError;
  *old = w->host;
  w->host = fresh;
  w->bytes = bytes;
  return ncclSuccess;
}

/* -- to_host -- */
static ncclResult_t to_host(workspace *w, const void *buffer, size_t bytes)
{
  unsigned char *old;
  TRY(replace(w, bytes, &old));
  free(old);
  CUDA(cudaMemcpyAsync(w->host, buffer, bytes, cudaMemcpyDeviceToHost, w->stream));
  return await_stream(w);
}

/* -- to_device -- */
static ncclResult_t to_device(workspace *w, void *buffer)
{
  CUDA(cudaMemcpyAsync(buffer, w->host, w->bytes, cudaMemcpyHostToDevice, w->stream));
  return await_stream(w);
}

/* -- to_new_buffer -- */
static ncclResult_t to_new_buffer(workspace *w, const char **buffer)
{
  char *fresh;
  TRY(allocate(w, w->bytes, &fresh));
  *buffer = fresh;
  return to_device(w, fresh);
}
