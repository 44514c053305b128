/* A stand-in for NCCL and the CUDA runtime, in host memory, with a thread for each rank.
 * It is as strict as it can be: buffers must come from cudaMalloc and be large enough, both ends
 * of a message must agree, and sends and receives must be grouped. */
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <nccl.h>

#define MOST 16
#define LOCKED(code) do { pthread_mutex_lock(&lock); code; pthread_mutex_unlock(&lock); } while (0)
#define NEED(condition) do { if (!(condition)) return ncclInvalidUsage; } while (0)

struct ncclComm { int rank, size, world[MOST]; };
typedef struct message { struct message *next; size_t bytes; int type; char data[]; } message;
typedef struct block { struct block *next; size_t bytes; char data[]; } block;
typedef struct { void *to; size_t count; ncclDataType_t type; int peer; ncclComm_t comm; } receive;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t posted = PTHREAD_COND_INITIALIZER;
static message *mail[MOST][MOST];
static block *blocks;
static int communicators;
static _Thread_local int depth, waiting;
static _Thread_local receive pending[MOST];

static size_t width(ncclDataType_t type) { return (size_t[]){1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}[type]; }

static int on_device(const void *pointer, size_t bytes)
{
  const char *p = pointer;
  int found = 0;
  LOCKED(for (block *b = blocks; b; b = b->next) found |= b->data <= p && p + bytes <= b->data + b->bytes);
  return found;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes)
{
  block *b = malloc(sizeof(block) + bytes);
  *pointer = memset(b->data, 0x5A, b->bytes = bytes);
  LOCKED(b->next = blocks; blocks = b);
  return cudaSuccess;
}

cudaError_t cudaFree(void *pointer)
{
  block **at, *found;
  LOCKED(for (at = &blocks; *at && (*at)->data != pointer;) at = &(*at)->next;
         if ((found = *at)) *at = found->next);
  free(found);
  return found ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t s)
{
  int down = kind == cudaMemcpyDeviceToHost;
  if (on_device(from, bytes) != down || on_device(to, bytes) == down) return cudaErrorInvalidValue;
  memcpy(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t s) { return cudaSuccess; }

/* How many buffers, communicators and messages are left. */
int leaks(void)
{
  int count = communicators;
  for (block *b = blocks; b; b = b->next) count++;
  for (int i = 0; i < MOST * MOST; i++) count += mail[i / MOST][i % MOST] != NULL;
  return count;
}

ncclComm_t make_world(int rank, int size)
{
  ncclComm_t comm = malloc(sizeof *comm);
  comm->rank = rank, comm->size = size;
  for (int i = 0; i < size; i++) comm->world[i] = i;
  LOCKED(communicators++);
  return comm;
}

static void post(const void *data, size_t count, ncclDataType_t type, int peer, ncclComm_t comm)
{
  message *m = malloc(sizeof(message) + count * width(type)), **end;
  m->next = NULL, m->type = type;
  memcpy(m->data, data, m->bytes = count * width(type));
  LOCKED(for (end = &mail[comm->world[comm->rank]][comm->world[peer]]; *end;) end = &(*end)->next;
         *end = m; pthread_cond_broadcast(&posted));
}

static int collect(void *to, size_t count, ncclDataType_t type, int peer, ncclComm_t comm)
{
  message **box = &mail[comm->world[peer]][comm->world[comm->rank]], *m;
  struct timespec deadline = {time(NULL) + 20};
  LOCKED(while (!*box && !pthread_cond_timedwait(&posted, &lock, &deadline));
         if ((m = *box)) *box = m->next);
  int agrees = m && m->type == type && m->bytes == count * width(type);
  if (agrees) memcpy(to, m->data, m->bytes);
  free(m);
  return agrees;
}

#define FOLD(T, MAX, MIN) \
  for (size_t i = 0; i < count; i++) { \
    T *a = (T *)total + i, b = ((T *)term)[i]; \
    *a = op == ncclMax ? MAX(*a, b) : op == ncclMin ? MIN(*a, b) : *a + b; \
    if (op == ncclAvg && last) *a /= ranks; \
  } \
  return 1
#define LARGER(a, b) (a > b ? a : b)
#define SMALLER(a, b) (a < b ? a : b)

static int fold(void *total, void *term, size_t count, ncclDataType_t type, ncclRedOp_t op, int last, int ranks)
{
  switch (type) {
  case ncclInt8: FOLD(int8_t, LARGER, SMALLER);
  case ncclUint8: FOLD(uint8_t, LARGER, SMALLER);
  case ncclInt32: FOLD(int32_t, LARGER, SMALLER);
  case ncclUint32: FOLD(uint32_t, LARGER, SMALLER);
  case ncclFloat32: FOLD(float, fmaxf, fminf);
  case ncclFloat64: FOLD(double, fmax, fmin);
  default: return 0;
  }
}

/* Rank `from` sends to rank `to`; -1 is everyone. `cut` gives each receiver its own piece, and an
 * `op` of -1 keeps each sender's apart. */
static ncclResult_t collective(const char *send, char *recv, size_t count, ncclDataType_t type, int op,
                               int from, int to, int cut, ncclComm_t comm)
{
  size_t bytes = count * width(type);
  int n = comm->size, apart = op < 0 && from < 0;
  NEED(from < n && to < n && on_device(send, bytes * (cut ? n : 1)));
  if (from < 0 || from == comm->rank)
    for (int peer = 0; peer < n; peer++)
      if (to < 0 || to == peer) post(send + cut * peer * bytes, count, type, peer, comm);
  if (to >= 0 && to != comm->rank) return ncclSuccess;
  NEED(on_device(recv, bytes * (apart ? n : 1)));
  _Alignas(8) char term[bytes];
  for (int peer = 0; peer < n; peer++) {
    if (from >= 0 && from != peer) continue;
    int folds = op >= 0 && peer > 0;
    NEED(collect(folds ? term : recv + apart * peer * bytes, count, type, peer, comm));
    NEED(!folds || fold(recv, term, count, type, op, peer == n - 1, n));
  }
  return ncclSuccess;
}

#define BUFFERS const void *send, void *recv, size_t count, ncclDataType_t type
#define WHERE ncclComm_t comm, cudaStream_t stream
#define RUN(op, from, to, cut) { return collective(send, recv, count, type, op, from, to, cut, comm); }
ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t op, WHERE) RUN(op, -1, -1, 0)
ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t op, int root, WHERE) RUN(op, -1, root, 0)
ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t op, WHERE) RUN(op, -1, -1, 1)
ncclResult_t ncclBroadcast(BUFFERS, int root, WHERE) RUN(-1, root, -1, 0)
ncclResult_t ncclAllGather(BUFFERS, WHERE) RUN(-1, -1, -1, 0)
ncclResult_t ncclAlltoAll(BUFFERS, WHERE) RUN(-1, -1, -1, 1)

ncclResult_t ncclSend(const void *send, size_t count, ncclDataType_t type, int peer, WHERE)
{
  NEED(depth && peer < comm->size && on_device(send, count * width(type)));
  post(send, count, type, peer, comm);
  return ncclSuccess;
}

ncclResult_t ncclRecv(void *recv, size_t count, ncclDataType_t type, int peer, WHERE)
{
  NEED(depth && peer < comm->size && on_device(recv, count * width(type)));
  pending[waiting++] = (receive){recv, count, type, peer, comm};
  return ncclSuccess;
}

ncclResult_t ncclGroupStart(void) { return depth++ ? ncclInvalidUsage : ncclSuccess; }

ncclResult_t ncclGroupEnd(void)
{
  NEED(depth--);
  for (receive *r = pending; waiting; r++, waiting--) NEED(collect(r->to, r->count, r->type, r->peer, r->comm));
  return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *split, ncclConfig_t *config)
{
  int own[2] = {color, key}, all[MOST][2];
  for (int peer = 0; peer < comm->size; peer++) post(own, 2, ncclInt32, peer, comm);
  for (int peer = 0; peer < comm->size; peer++) NEED(collect(all[peer], 2, ncclInt32, peer, comm));
  ncclComm_t made = *split = make_world(0, 0);
  for (int k = 0; k < MOST; k++)
    for (int peer = 0; peer < comm->size; peer++)
      if (all[peer][0] == color && all[peer][1] == k) {
        if (peer == comm->rank) made->rank = made->size;
        made->world[made->size++] = comm->world[peer];
      }
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { return *rank = comm->rank, ncclSuccess; }
ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { return *size = comm->size, ncclSuccess; }

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
  free(comm);
  LOCKED(communicators--);
  return ncclSuccess;
}
