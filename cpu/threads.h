/* Divides work among the threads of a team. */
#ifndef SOFTDOT_CPU_THREADS_H
#define SOFTDOT_CPU_THREADS_H

#include <stdint.h>

/* Does items [begin, end). `thread` is below the count given to sd_parallel, and no two ranges
 * that run at once share it. */
typedef void sd_task(const void *job, int thread, int64_t begin, int64_t end);

/* Divides `items` among at most `threads` threads of the team that sd_with_team has formed, and
 * returns when all are done. Tasks run with IEEE rounding and subnormals, whatever mode the caller
 * is in. */
void sd_parallel(int threads, int64_t items, sd_task *task, const void *job);

#endif
