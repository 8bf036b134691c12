/* Engines in one process, linked through the public header alone. */
#ifndef TESTS_CLUSTER_H
#define TESTS_CLUSTER_H

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "rdma_transport.h"
#include "support/check.h"

enum {
    MEMBERS = 3,
    PATIENCE = 60, /* seconds, after which a wait counts as a hang */
};

#define COUNT(array) (sizeof(array) / sizeof *(array))

extern rt_engine *engines[MEMBERS];
extern bool over_shm; /* or tcp */

/* Each thread has a generator of its own. */
void seed_random(uint64_t seed);
unsigned below(unsigned bound);
bool chance(unsigned percent);
pthread_t start_thread(void (*work)(void *), void *argument);
void dawdle(unsigned most_microseconds);
/* For polling loops: sleeps a moment, and fails once `*naps` add up to PATIENCE. */
void sleep_briefly(int *sleeps, const char *awaited);

/* With so small a buffer, sends that nobody asks for soon have to wait. */
void open_engines(int count);
void link_engines(int rank, int peer);
void link_all(void);
bool is_linked(int rank, int peer);
/* Cuts at one end, and returns when both have noticed. */
void cut_link(int rank, int peer);
/* Fails if an engine still lists a transfer or a tensor. */
void expect_idle(void);
void free_engines(void);
int count_descriptors(void);

rt_key key_named(const char *text);
/* Waits for the end. */
rt_status finish(rt_transfer *transfer);

#endif
