// A thread pool for jobs that last microseconds, on cores that other services share.
//
// Each thread gets a share of adjacent work items, so that it reads memory as one stream, and then steals
// from the others. Items are claimed one by one and there is no barrier, so a thread that the system
// has descheduled holds up only its own item. Idle threads spin for a moment, then sleep.
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "kernels.h"

enum { SPINS = 200, YIELDS = 200, STACK_BYTES = 8 << 20, MOST_THREADS = 1024 };

static pthread_mutex_t caller = PTHREAD_MUTEX_INITIALIZER, sleep_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t work_posted = PTHREAD_COND_INITIALIZER;
static _Alignas(64) struct { Task task; const void *job; } current;
static struct { _Alignas(64) _Atomic uint64_t items; } shares[MOST_THREADS];
static _Alignas(64) atomic_int unfinished;
static _Alignas(64) atomic_int sleepers;
static _Alignas(64) atomic_long items_posted;
static _Alignas(64) atomic_int threads = 1;

static void rest(int round) {
  if (round >= SPINS) sched_yield();
#ifdef __x86_64__
  else __builtin_ia32_pause();
#elif defined(__aarch64__)
  else __asm__ volatile("isb");  // `yield` takes no time on most cores
#endif
}

// A share's items are [front, back). Its owner takes from the front and others from the back.
INLINE int left_in(uint64_t share) { return (int)(share >> 32) - (int)(uint32_t)share; }

static int work_on(int owner, int from_back) {
  int done = 0;
  for (uint64_t share = shares[owner].items; left_in(share);) {
    uint64_t smaller = from_back ? share - (1ull << 32) : share + 1;
    if (!atomic_compare_exchange_weak(&shares[owner].items, &share, smaller)) continue;
    int item = from_back ? smaller >> 32 : (uint32_t)share;
    current.task(current.job, item);  // a claimed item keeps `current` in place
    done++, share = shares[owner].items;
  }
  return done;
}

static void work(int own) {
  int done = work_on(own, 0), count = threads;
  for (int other = 1; other < count; other++) done += work_on((own + other) % count, 1);
  if (done) unfinished -= done;
}

static void *pool_thread(void *number) {
  int own = (intptr_t)number;
  for (int idle = 0;; idle++) {
    if (left_in(shares[own].items)) work(own), idle = 0;
    rest(idle);
    if (idle < SPINS + YIELDS) continue;
    pthread_mutex_lock(&sleep_lock);
    sleepers++;
    if (!left_in(shares[own].items)) pthread_cond_wait(&work_posted, &sleep_lock);
    sleepers--;
    pthread_mutex_unlock(&sleep_lock);
    idle = 0;
  }
  return NULL;
}

void parallel(Task task, const void *job, int items) {
  if (items == 1) {
    task(job, 0);
    return;
  }
  pthread_mutex_lock(&caller);
  current.task = task, current.job = job;
  unfinished = items;
  for (uint64_t own = 0, count = threads, front = 0, back; own < count; own++, front = back) {
    back = (items * (own + 1) + count - 1) / count;
    if (back > front) atomic_store_explicit(&shares[own].items, back << 32 | front, memory_order_release);
  }
  items_posted += items;
  atomic_thread_fence(memory_order_seq_cst);  // a thread that falls asleep sees its share, or is seen
  if (sleepers) {
    pthread_mutex_lock(&sleep_lock);
    pthread_cond_broadcast(&work_posted);
    pthread_mutex_unlock(&sleep_lock);
  }
  work(0);
  for (int round = 0; unfinished; round = min(round + 1, SPINS)) rest(round);
  pthread_mutex_unlock(&caller);
}

void grow_pool(int wanted) {
  pthread_attr_t options;
  pthread_attr_init(&options);
  pthread_attr_setdetachstate(&options, PTHREAD_CREATE_DETACHED);
  pthread_attr_setstacksize(&options, STACK_BYTES);  // macOS gives 512 KiB, which attention's wide heads outgrow
  pthread_t thread;
  pthread_mutex_lock(&caller);
  wanted = min(wanted, MOST_THREADS);
  while (threads < wanted && !pthread_create(&thread, &options, pool_thread, (void *)(intptr_t)threads)) threads++;
  pthread_mutex_unlock(&caller);
  pthread_attr_destroy(&options);
}

int thread_count(void) { return threads; }

// The number of items claimed so far, by which a health check tells a slow kernel from a hung one.
long progress(void) {
  long claimed = items_posted;
  for (int own = 0; own < threads; own++) claimed -= left_in(shares[own].items);
  return claimed;
}
