/* A stand-in for NCCL and the CUDA runtime, in host memory, with a thread for each rank.
 *
 * It is as strict as it can be. Buffers must come from cudaMalloc and be large enough, both ends of
 * a message must agree, and sends and receives must be grouped. Nothing happens until it is polled
 * for. A call that could wait for a dead peer is recorded as a complaint, even if all are alive.
 *
 * Link with --wrap for calloc, free and clock_gettime, to count host memory and to control time. */
#include <math.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <nccl.h>

#define MOST 16     /* The most ranks. */
#define SPLITS 64   /* The most splits of one world. */
#define PATIENCE 60 /* The real seconds after which a rank that polls in vain is stopped. */
/* Hold the lock until the enclosing block ends. */
#define LOCK __attribute__((cleanup(unlock))) int held = pthread_mutex_lock(&lock)
#define NEED(condition) \
  do { if (!(condition)) return complain("not true: " #condition), ncclInvalidUsage; } while (0)
#define MAY_FAIL(error) do { if (fails(__func__)) return error; } while (0)

/* One entry of a stream. A copy has no communicator, and a receive combines by `op` unless -1. */
typedef struct task {
  struct task *next;
  enum { SEND, RECEIVE, COPY } kind;
  ncclComm_t comm;
  char *buffer;
  size_t bytes;
  int type, peer, op;
  _Alignas(16) char data[];
} task;
typedef struct block { struct block *next; size_t bytes; int device; _Alignas(16) char data[]; } block;
struct ncclComm {
  int rank, size, world[MOST];
  int serial;   /* Which split made it, or -1 for a world. */
  int blocking;
  int delay;    /* How many more polls will say ncclInProgress, at the least. */
  int connected, finalizing, finalized;
  task *staged; /* Calls that were accepted, and are not yet on the stream. */
  ncclComm_t *child; /* Where the split in progress will put its result. */
  int splits;
};
/* Where the surviving ranks get an asynchronous error after a failure. */
enum { NOWHERE, ON_THE_WORLD, ON_THE_SPLITS };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static task *mail[MOST][MOST];
static block *blocks;
static struct { int joined, color, key, blocking, finalized; } members[SPLITS][MOST];
static struct { int rank, countdown, news, happened; char function[32]; } fault;
static int communicators, ticks;
static unsigned everyone, looked, ended; /* Sets of ranks, with a bit for each. */
static const char *first_complaint;
static _Thread_local int self = -1, depth, queries, seconds;
static _Thread_local time_t last_progress;
static _Thread_local task *stream, *receives;
static _Thread_local ncclComm_t grouped;

void __real_free(void *);
static void unlock(int *held) { pthread_mutex_unlock(&lock); }
static void complain(const char *text) { if (!first_complaint) first_complaint = text; }

/* ---- Faults and time ---- */

static int fails(const char *function)
{
  if (self != fault.rank || !fault.countdown || strcmp(function, fault.function)) return 0;
  return fault.happened = !--fault.countdown;
}

/* A rank that has failed does nothing that its peers can see. */
static int dead(int rank) { return fault.happened && rank == fault.rank; }

static int out_of_patience(void)
{
  if (time(NULL) - last_progress < PATIENCE) return 0;
  complain("polled for ever");
  return 1;
}

/* Time stands still until the fault. Then a second passes each time that every rank that is still
 * running has looked at the clock, so a thread that the machine holds up causes no timeout. */
int __wrap_clock_gettime(clockid_t clock, struct timespec *now)
{
  LOCK;
  looked |= 1u << self;
  if ((looked | ended) == everyone) ticks += fault.happened, looked = 0;
  *now = (struct timespec){seconds = ticks};
  return 0;
}

/* ---- Memory ---- */

static int inside(const void *pointer, size_t bytes, int device)
{
  const char *p = pointer;
  for (block *b = blocks; b; b = b->next)
    if (b->device == device && b->data <= p && p + bytes <= b->data + b->bytes) return 1;
  return 0;
}

static void *new_block(size_t bytes, int device)
{
  block *b = malloc(sizeof(block) + bytes);
  *b = (block){blocks, bytes, device};
  blocks = b;
  return memset(b->data, device ? 0x5A : 0, bytes);
}

static void free_block(void *pointer, int device)
{
  block **at = &blocks;
  while (*at && ((*at)->data != pointer || (*at)->device != device)) at = &(*at)->next;
  block *found = *at;
  if (!found) return complain("freed what was not allocated");
  *at = found->next;
  __real_free(found);
}

void *__wrap_calloc(size_t count, size_t bytes)
{
  LOCK;
  if (fails("calloc")) return NULL;
  return new_block(count * bytes, 0);
}

void __wrap_free(void *pointer)
{
  LOCK;
  if (pointer) free_block(pointer, 0);
}

/* ---- Streams ---- */

static task *new_task(task fields, const void *data)
{
  task *t = malloc(sizeof(task) + (data ? fields.bytes : 0));
  *t = fields;
  if (data) memcpy(t->data, data, t->bytes);
  return t;
}

static void append(task **list, task *tasks)
{
  while (*list) list = &(*list)->next;
  *list = tasks;
}

static void drop_first(task **list)
{
  task *first = *list;
  *list = first->next;
  __real_free(first);
}

#define FOLD(T, MAX, MIN) \
  for (size_t i = 0; i < t->bytes / sizeof(T); i++) { \
    T *a = (T *)t->buffer + i, b = ((const T *)term)[i]; \
    *a = t->op == ncclMax ? MAX(*a, b) : t->op == ncclMin ? MIN(*a, b) : *a + b; \
    if (t->op == ncclAvg && t->peer == t->comm->size - 1) *a /= t->comm->size; \
  } \
  return
#define LARGER(a, b) (a > b ? a : b)
#define SMALLER(a, b) (a < b ? a : b)

static void fold(task *t, const void *term)
{
  switch (t->type) {
  case ncclInt8: FOLD(int8_t, LARGER, SMALLER);
  case ncclUint8: FOLD(uint8_t, LARGER, SMALLER);
  case ncclInt32: FOLD(int32_t, LARGER, SMALLER);
  case ncclUint32: FOLD(uint32_t, LARGER, SMALLER);
  case ncclInt64: FOLD(int64_t, LARGER, SMALLER);
  case ncclUint64: FOLD(uint64_t, LARGER, SMALLER);
  case ncclFloat32: FOLD(float, fmaxf, fminf);
  case ncclFloat64: FOLD(double, fmax, fmin);
  default: complain("the stand-in cannot reduce this type");
  }
}

/* Carry out a task, unless it has to wait for a message. */
static int attempt(task *t)
{
  if (!inside(t->buffer, t->bytes, 1)) return complain("a buffer was freed while in use"), 1;
  if (t->kind == COPY) return memcpy(t->buffer, t->data, t->bytes), 1;
  int peer = t->comm->world[t->peer];
  if (t->kind == SEND) {
    task message = {.bytes = t->bytes, .type = t->type};
    if (!dead(self)) append(&mail[self][peer], new_task(message, t->buffer));
    return 1;
  }
  task *message = mail[peer][self];
  if (!message) return 0;
  if (message->type != t->type || message->bytes != t->bytes) complain("the two ends disagree");
  else if (t->op < 0) memcpy(t->buffer, message->data, t->bytes);
  else fold(t, message->data);
  drop_first(&mail[peer][self]);
  return 1;
}

static void advance(void)
{
  for (; stream && attempt(stream); last_progress = time(NULL)) drop_first(&stream);
}

/* For a call that waits for the device, which is safe only while no collective is on the stream. */
static void synchronize(const char *complaint)
{
  for (task *t = stream; t; t = t->next)
    if (t->comm) return complain(complaint);
  advance();
}

cudaError_t cudaStreamQuery(cudaStream_t s)
{
  LOCK;
  MAY_FAIL(cudaErrorUnknown);
  if (out_of_patience()) return cudaErrorUnknown;
  /* Work is never done at the first time of asking. */
  if (stream && queries++) advance();
  if (!stream) queries = 0;
  return stream ? cudaErrorNotReady : cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t s)
{
  LOCK;
  synchronize("cudaStreamSynchronize may block");
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **pointer, size_t bytes)
{
  LOCK;
  synchronize("cudaMalloc may block");
  MAY_FAIL(cudaErrorMemoryAllocation);
  *pointer = new_block(bytes, 1);
  return cudaSuccess;
}

cudaError_t cudaFree(void *pointer)
{
  LOCK;
  synchronize("cudaFree may block");
  free_block(pointer, 1);
  MAY_FAIL(cudaErrorUnknown);
  return cudaSuccess;
}

/* Host memory is pageable, so a copy waits for the stream. One to the device lands later. */
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind, cudaStream_t s)
{
  LOCK;
  int down = kind == cudaMemcpyDeviceToHost;
  synchronize("cudaMemcpyAsync may block");
  MAY_FAIL(cudaErrorUnknown);
  if (!inside(from, bytes, down) || !inside(to, bytes, !down)) return cudaErrorInvalidValue;
  if (down) memcpy(to, from, bytes);
  else append(&stream, new_task((task){.kind = COPY, .buffer = to, .bytes = bytes}, from));
  return cudaSuccess;
}

/* ---- Communicators ---- */

static ncclComm_t new_communicator(int serial, int blocking)
{
  ncclComm_t comm = malloc(sizeof *comm);
  *comm = (struct ncclComm){.serial = serial, .blocking = blocking};
  communicators++;
  return comm;
}

static void free_communicator(ncclComm_t comm)
{
  while (comm->staged) drop_first(&comm->staged);
  __real_free(comm);
  communicators--;
}

static int ready(ncclComm_t comm) { return !comm->delay && !comm->staged && !comm->child && !comm->finalizing; }

static int all_have_joined(ncclComm_t world)
{
  for (int peer = 0; peer < world->size; peer++)
    if (!members[world->splits - 1][peer].joined) return 0;
  return 1;
}

/* NCCL hands over the new communicator when a split ends, even if the split has failed. */
static void end_split(ncclComm_t world)
{
  int serial = world->splits - 1;
  if (!inside(world->child, sizeof(ncclComm_t), 0)) {
    complain("a split outlived the memory for its result");
  } else {
    ncclComm_t made = *world->child = new_communicator(serial, members[serial][self].blocking);
    for (int key = 0; key < MOST; key++)
      for (int peer = 0; peer < world->size; peer++)
        if (members[serial][peer].joined && members[serial][peer].key == key &&
            members[serial][peer].color == members[serial][self].color) {
          if (peer == self) made->rank = made->size;
          made->world[made->size++] = peer;
        }
  }
  world->child = NULL;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child, ncclConfig_t *config)
{
  {
    LOCK;
    MAY_FAIL(ncclSystemError);
    NEED(ready(comm) && comm->serial < 0 && comm->splits < SPLITS);
    __typeof__(**members) *own = &members[comm->splits++][self];
    own->joined = 1, own->color = color, own->key = key;
    own->blocking = config ? config->blocking != 0 : comm->blocking;
    *(comm->child = child) = NULL;
    if (!comm->blocking) return comm->delay = 2, ncclInProgress;
  }
  for (;; sched_yield()) {
    LOCK;
    if (all_have_joined(comm)) return end_split(comm), ncclSuccess;
    /* Here the real NCCL may wait for ever, and no caller can prevent it. */
    if (fault.happened || out_of_patience()) return comm->child = NULL, ncclSystemError;
  }
}

static ncclResult_t state_of(ncclComm_t comm)
{
  if (fault.happened && !dead(self) && fault.news == (comm->serial < 0 ? ON_THE_WORLD : ON_THE_SPLITS)) {
    if (comm->child) end_split(comm);
    return ncclSystemError;
  }
  if (comm->delay) return comm->delay--, ncclInProgress;
  if (comm->child) {
    if (!all_have_joined(comm)) return ncclInProgress;
    end_split(comm);
  }
  for (int i = 0; i < comm->size; i++) {
    if (comm->finalizing && !members[comm->serial][comm->world[i]].finalized) return ncclInProgress;
    /* The first call connects to the peers, on the host. */
    if (comm->staged && !comm->connected && dead(comm->world[i])) return ncclInProgress;
  }
  comm->connected |= comm->staged != NULL;
  append(&stream, comm->staged);
  comm->staged = NULL;
  comm->finalized = comm->finalizing;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state)
{
  LOCK;
  MAY_FAIL(ncclSystemError);
  *state = out_of_patience() ? ncclInternalError : state_of(comm);
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank)
{
  LOCK;
  MAY_FAIL(ncclSystemError);
  NEED(ready(comm));
  return *rank = comm->rank, ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size)
{
  LOCK;
  MAY_FAIL(ncclSystemError);
  NEED(ready(comm));
  return *size = comm->size, ncclSuccess;
}

ncclResult_t ncclCommFinalize(ncclComm_t comm)
{
  LOCK;
  MAY_FAIL(ncclSystemError);
  NEED(ready(comm) && comm->serial >= 0 && !comm->blocking);
  members[comm->serial][self].finalized = comm->finalizing = comm->delay = 1;
  return ncclInProgress;
}

ncclResult_t ncclCommDestroy(ncclComm_t comm)
{
  LOCK;
  NEED(comm->serial >= 0);
  if (!comm->finalized) complain("ncclCommDestroy may block");
  free_communicator(comm);
  MAY_FAIL(ncclSystemError);
  return ncclSuccess;
}

ncclResult_t ncclCommAbort(ncclComm_t comm)
{
  LOCK;
  NEED(comm->serial >= 0 && !depth);
  for (task **at = &stream; *at;)
    if ((*at)->comm == comm) drop_first(at); else at = &(*at)->next;
  synchronize("ncclCommAbort may block on another communicator's kernel");
  free_communicator(comm);
  return ncclSuccess;
}

/* ---- Collectives ---- */

static size_t width(ncclDataType_t type) { return (size_t[]){1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1}[type]; }

static ncclResult_t launch(ncclComm_t comm)
{
  if (depth) return grouped = comm, ncclSuccess;
  append(&comm->staged, receives);
  receives = NULL;
  if (!comm->blocking) return comm->delay = 2, ncclInProgress;
  complain("a blocking communicator may block as it connects");
  return state_of(comm);
}

/* Receives go after all the sends of their group, which lets every rank send first. */
static ncclResult_t stage(int kind, const void *buffer, size_t bytes, int type, int op, int peer, ncclComm_t comm)
{
  NEED(!comm->delay && !comm->finalizing);
  NEED(0 <= peer && peer < comm->size && inside(buffer, bytes, 1));
  grouped = comm;
  task fields = {NULL, kind, comm, (char *)buffer, bytes, type, peer, op};
  append(kind == SEND ? &comm->staged : &receives, new_task(fields, NULL));
  return ncclSuccess;
}

/* Rank `from` sends to rank `to`; -1 is everyone. `cut` gives each receiver its own piece, and an
 * `op` of -1 keeps each sender's apart. */
static ncclResult_t collective(const char *send, char *recv, size_t count, ncclDataType_t type, int op,
                               int from, int to, int cut, ncclComm_t comm)
{
  size_t bytes = count * width(type);
  int n = comm->size, apart = op < 0 && from < 0, own = comm->rank;
  NEED((depth || ready(comm)) && from < n && to < n && inside(send, bytes * (cut ? n : 1), 1));
  for (int peer = 0; peer < n; peer++) {
    if ((from < 0 || from == own) && (to < 0 || to == peer))
      NEED(!stage(SEND, send + cut * peer * bytes, bytes, type, -1, peer, comm));
    if ((to < 0 || to == own) && (from < 0 || from == peer))
      NEED(!stage(RECEIVE, recv + apart * peer * bytes, bytes, type, peer ? op : -1, peer, comm));
  }
  return launch(comm);
}

#define BUFFERS const void *send, void *recv, size_t count, ncclDataType_t type
#define WHERE ncclComm_t comm, cudaStream_t s
#define RUN(op, from, to, cut) \
  { LOCK; MAY_FAIL(ncclSystemError); return collective(send, recv, count, type, op, from, to, cut, comm); }
ncclResult_t ncclAllReduce(BUFFERS, ncclRedOp_t op, WHERE) RUN(op, -1, -1, 0)
ncclResult_t ncclReduce(BUFFERS, ncclRedOp_t op, int root, WHERE) RUN(op, -1, root, 0)
ncclResult_t ncclReduceScatter(BUFFERS, ncclRedOp_t op, WHERE) RUN(op, -1, -1, 1)
ncclResult_t ncclBroadcast(BUFFERS, int root, WHERE) RUN(-1, root, -1, 0)
ncclResult_t ncclAllGather(BUFFERS, WHERE) RUN(-1, -1, -1, 0)
ncclResult_t ncclAlltoAll(BUFFERS, WHERE) RUN(-1, -1, -1, 1)

/* Inside a group too, a call on a non-blocking communicator may say ncclInProgress. */
#define MESSAGE(kind) \
  { \
    LOCK; \
    MAY_FAIL(ncclSystemError); \
    NEED(depth && !stage(kind, buffer, count * width(type), type, -1, peer, comm)); \
    return comm->blocking ? ncclSuccess : ncclInProgress; \
  }
ncclResult_t ncclSend(const void *buffer, size_t count, ncclDataType_t type, int peer, WHERE) MESSAGE(SEND)
ncclResult_t ncclRecv(void *buffer, size_t count, ncclDataType_t type, int peer, WHERE) MESSAGE(RECEIVE)

ncclResult_t ncclGroupStart(void)
{
  LOCK;
  MAY_FAIL(ncclSystemError);
  NEED(!depth++);
  grouped = NULL;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void)
{
  LOCK;
  NEED(depth--);
  ncclResult_t status = grouped ? launch(grouped) : ncclSuccess;
  MAY_FAIL(ncclSystemError);
  return status;
}

/* ---- What tests call ---- */

/* Start afresh. The `nth` call of `function` on `rank` will fail, or none if `nth` is 0. */
void reset(int rank, const char *function, int nth, int news)
{
  for (int i = 0; i < MOST * MOST; i++)
    while (mail[i / MOST][i % MOST]) drop_first(&mail[i / MOST][i % MOST]);
  while (blocks) free_block(blocks->data, blocks->device);
  memset(members, 0, sizeof members);
  fault = (__typeof__(fault)){rank, nth, news};
  strcpy(fault.function, function);
  communicators = ticks = looked = ended = 0, first_complaint = NULL;
}

/* Make this thread a rank. A non-blocking world starts out still initialising. */
ncclComm_t make_world(int rank, int size, int blocking)
{
  LOCK;
  ncclComm_t world = new_communicator(-1, blocking);
  self = world->rank = rank, world->size = size, world->delay = blocking ? 0 : 2;
  for (int i = 0; i < size; i++) world->world[i] = i;
  everyone = (1u << size) - 1;
  seconds = queries = depth = 0, stream = receives = NULL, last_progress = time(NULL);
  return world;
}

/* The caller's own ncclCommAbort of the world, which a plan may not call. */
void end_world(ncclComm_t world)
{
  LOCK;
  if (stream || depth) complain("returned with work on the stream, or a group open");
  if (world->child) end_split(world);
  free_communicator(world);
  ended |= 1u << self;
}

/* Memory for the caller's operands and results, which no fault touches. */
void *device_buffer(size_t bytes) { LOCK; return new_block(bytes, 1); }
void free_device_buffer(void *pointer) { LOCK; free_block(pointer, 1); }

const char *complaint(void) { return first_complaint; }
int fault_happened(void) { return fault.happened; }
int seconds_waited(void) { return seconds; }
int splits_of(ncclComm_t world) { return world->splits; }
int communicators_left(void) { return communicators; }

int buffers_left(int device)
{
  LOCK;
  int count = 0;
  for (block *b = blocks; b; b = b->next) count += b->device == device;
  return count;
}

int messages_left(void)
{
  int count = 0;
  for (int i = 0; i < MOST * MOST; i++) count += mail[i / MOST][i % MOST] != NULL;
  return count;
}
