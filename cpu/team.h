/* Forms the team of OpenMP threads that runs a call.
 *
 * An OpenMP runtime cannot report a failure: it ends the process if it cannot start a thread, and
 * after a fork it waits for threads that are gone. This file keeps it out of both situations. */
#ifndef SOFTDOT_CPU_TEAM_H
#define SOFTDOT_CPU_TEAM_H

/* Calls work(argument) where sd_team_size is at most `limit`, and at least `wanted` if the system
 * grants that many threads. */
void sd_with_team(int wanted, int limit, void (*work)(const void *), const void *argument);

/* The number of threads that a parallel region on this thread must ask for. */
int sd_team_size(void);

/* The threads that a context uses: `requested` unless it is 0, else OMP_NUM_THREADS, else `cores`.
 */
int sd_thread_limit(int requested, int cores);

#endif
