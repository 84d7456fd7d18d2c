/* Requests through an io_uring, by each of the ways that programs reach one. */
#define _GNU_SOURCE
#include <liburing.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

#pragma GCC visibility push(default)

/* As syscall(). With none, the ring's calls are liburing's. */
typedef long (*system_call)(long, ...);

struct ring {
  struct io_uring queues;
  system_call call;
};

/* Null if the host forbids io_uring. */
struct ring* ring_open(system_call call, unsigned flags) {
  struct ring* ring = calloc(1, sizeof *ring);
  struct io_uring_params layout = {.flags = flags, .sq_thread_idle = 10};
  ring->call = call;
  int result = 0;
  if (call == NULL) {
    result = io_uring_queue_init_params(4, &ring->queues, &layout);
  } else if ((result = (int)call(SYS_io_uring_setup, 4, &layout)) >= 0) {
    const int fd = result;
    result = io_uring_queue_mmap(fd, &layout, &ring->queues);
    ring->queues.features = layout.features;
    for (unsigned i = 0; i < layout.sq_entries; ++i) {
      ring->queues.sq.array[i] = i;
    }
  }
  if (result < 0) {
    free(ring);
    return NULL;
  }
  return ring;
}

int ring_fix_file(struct ring* ring, int fd) {
  return ring->call == NULL ? io_uring_register_files(&ring->queues, &fd, 1)
                            : (int)ring->call(SYS_io_uring_register, ring->queues.ring_fd,
                                              IORING_REGISTER_FILES, &fd, 1);
}

void ring_add(struct ring* ring, const struct io_uring_sqe* request) {
  *io_uring_get_sqe(&ring->queues) = *request;
}

void ring_submit(struct ring* ring) {
  struct io_uring_sq* queue = &ring->queues.sq;
  const unsigned count = queue->sqe_tail - queue->sqe_head;
  if (ring->call == NULL) {
    io_uring_submit(&ring->queues);
    return;
  }
  queue->sqe_head = queue->sqe_tail;
  __atomic_store_n(queue->ktail, queue->sqe_tail, __ATOMIC_SEQ_CST);
  const int polled = (ring->queues.flags & IORING_SETUP_SQPOLL) != 0;
  if (!polled || (__atomic_load_n(queue->kflags, __ATOMIC_SEQ_CST) & IORING_SQ_NEED_WAKEUP) != 0) {
    ring->call(SYS_io_uring_enter, ring->queues.ring_fd, polled ? 0 : count, 0,
               polled ? IORING_ENTER_SQ_WAKEUP : 0, NULL, 0);
  }
}

int ring_result(struct ring* ring) {
  struct io_uring_cqe* completion = NULL;
  while (io_uring_wait_cqe(&ring->queues, &completion) != 0) {
  }
  const int result = completion->res;
  io_uring_cqe_seen(&ring->queues, completion);
  return result;
}
