#include "cpu/topology.h"

#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#include "backends/formats.h"
#include "cpu/quota.h"

#ifdef SD_HAVE_HWLOC
#include <hwloc.h>
#ifdef _OPENMP
#include <omp.h>
#endif

/* A virtual machine reports its host's whole cache, although other guests fill most of it. Hardly
 * any real processor has more than this for each core. */
#define LARGEST_SHARE (INT64_C(16) << 20)

static int count_within(hwloc_topology_t machine, hwloc_const_cpuset_t set, hwloc_obj_type_t type) {
    int count = 0;
    hwloc_obj_t object = NULL;
    while ((object = hwloc_get_next_obj_covering_cpuset_by_type(machine, set, type, object)))
        count++;
    return count;
}

static void read_cache(hwloc_topology_t machine, hwloc_const_cpuset_t allowed,
                       hwloc_obj_type_t type, sd_topology *t) {
    hwloc_obj_t cache = hwloc_get_next_obj_covering_cpuset_by_type(machine, allowed, type, NULL);
    if (!cache || cache->attr->cache.size == 0)
        return;
    const int64_t cores = sd_max(count_within(machine, cache->cpuset, HWLOC_OBJ_CORE), 1);
    const int64_t size = sd_min((int64_t)cache->attr->cache.size, cores * LARGEST_SHARE);
    t->share_bytes = size / cores;
    t->cache_bytes = size * count_within(machine, allowed, type);
    if (type == HWLOC_OBJ_L2CACHE)
        t->l2_bytes = t->share_bytes;
}

/* An OpenMP runtime that binds threads has already confined this one to its first place, so the
 * affinity mask no longer shows where a team may run. The places do. */
static bool read_openmp_places(hwloc_cpuset_t allowed) {
#ifdef _OPENMP
    const int places = omp_get_proc_bind() == omp_proc_bind_false ? 0 : omp_get_num_places();
    for (int place = 0; place < places; place++) {
        const int count = omp_get_place_num_procs(place);
        int processors[count + 1];
        omp_get_place_proc_ids(place, processors);
        for (int i = 0; i < count; i++)
            hwloc_bitmap_set(allowed, (unsigned)processors[i]);
    }
#endif
    return !hwloc_bitmap_iszero(allowed);
}

static void read_machine(hwloc_topology_t machine, hwloc_cpuset_t allowed, sd_topology *t) {
    if (!(hwloc_topology_is_thissystem(machine) && read_openmp_places(allowed)) &&
        hwloc_get_cpubind(machine, allowed, HWLOC_CPUBIND_PROCESS) != 0)
        hwloc_bitmap_fill(allowed);
    const int cores = count_within(machine, allowed, HWLOC_OBJ_CORE);
    if (cores > 0)
        t->cores = cores;
    read_cache(machine, allowed, HWLOC_OBJ_L2CACHE, t);
    read_cache(machine, allowed, HWLOC_OBJ_L3CACHE, t);
    hwloc_obj_t package = hwloc_get_obj_by_type(machine, HWLOC_OBJ_PACKAGE, 0);
    const char *model = package ? hwloc_obj_get_info_by_name(package, "CPUModel") : NULL;
    if (model)
        snprintf(t->model, sizeof t->model, "%s", model);
}

static void ask_hwloc(sd_topology *t) {
    hwloc_topology_t machine;
    if (hwloc_topology_init(&machine) != 0)
        return;
#if HWLOC_API_VERSION >= 0x20500
    /* Otherwise discovery moves the calling thread to each core in turn. */
    hwloc_topology_set_flags(machine, HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
#endif
    hwloc_cpuset_t allowed = hwloc_bitmap_alloc();
    if (allowed && hwloc_topology_load(machine) == 0)
        read_machine(machine, allowed, t);
    hwloc_bitmap_free(allowed);
    hwloc_topology_destroy(machine);
}
#endif

sd_topology sd_read_topology(void) {
    sd_topology t = {.cores = (int)sd_max(sysconf(_SC_NPROCESSORS_ONLN), 1),
                     .l2_bytes = 512 << 10,
                     .share_bytes = 2 << 20,
                     .cache_bytes = 32 << 20,
                     .model = "CPU"};
#ifdef SD_HAVE_HWLOC
    ask_hwloc(&t);
#endif
    t.share_bytes = sd_max(t.share_bytes, t.l2_bytes);
    return t;
}

static sd_topology host;

static void load_host(void) {
    host = sd_read_topology();
    const int64_t quota = sd_quota_cores("");
    if (quota)
        host.cores = (int)sd_min(host.cores, quota);
}

const sd_topology *sd_host_topology(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_host);
    return &host;
}
