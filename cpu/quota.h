/* The CPU quota of Linux's control groups, which neither OpenMP nor hwloc looks at. */
#ifndef SOFTDOT_CPU_QUOTA_H
#define SOFTDOT_CPU_QUOTA_H

#include <stdint.h>

/* The cores that the tightest quota over this process pays for, rounded up; 0 if there is none.
 * `root` stands before /proc and /sys, and is "" outside tests. */
int64_t sd_quota_cores(const char *root);

#endif
