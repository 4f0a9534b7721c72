/* What the machine offers this process: read once, from hwloc where the build has it. */
#ifndef SOFTDOT_CPU_TOPOLOGY_H
#define SOFTDOT_CPU_TOPOLOGY_H

#include <stdint.h>

typedef struct sd_topology {
    int cores;           /* physical, within the affinity mask and the cgroup's quota */
    int64_t l2_bytes;    /* of one core */
    int64_t share_bytes; /* one core's share of the last-level cache, and at least its L2 */
    int64_t cache_bytes; /* all last-level caches together */
    char model[64];
} sd_topology;

/* Reads the machine anew, and leaves the quota out. */
sd_topology sd_read_topology(void);

const sd_topology *sd_host_topology(void);

#endif
