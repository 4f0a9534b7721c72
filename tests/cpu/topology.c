/* What the CPU backend makes of machines other than this one. */
#include <inttypes.h>
#include <sys/stat.h>
#include <unistd.h>

#include "cpu/device.h"
#include "cpu/quota.h"
#include "tests/harness/test.h"

#define MIB (INT64_C(1) << 20)

static sd_cpu_plan plan_lines(const sd_cpu *cpu, int64_t lines, int64_t length, bool columns) {
    static char views[2];
    const int64_t step = columns ? 4 * lines : 4, stride = columns ? 4 : 4 * length;
    const sd_softmax_problem p = {{&views[0], &views[1], &views[1]},
                                  SOFTDOT_F32,
                                  SOFTDOT_F32,
                                  .scale = 1,
                                  .length = length,
                                  .step = {step, step, step},
                                  .lines = {1, lines, {lines}, {{stride, stride, stride}}}};
    sd_cpu_plan plan = {0};
    sd_cpu_plan_softmax(cpu, &(sd_problem){SD_SOFTMAX, .softmax = p}, &plan);
    return plan;
}

static sd_cpu_plan plan_softmax(const sd_cpu *cpu, int64_t rows, int64_t length) {
    return plan_lines(cpu, rows, length, false);
}

static void check_columns(const sd_cpu *cpu) {
    const sd_cpu_plan narrow = plan_lines(cpu, 10, 131072, true);
    CHECK(narrow.threads == cpu->base.threads && narrow.softmax.segments >= narrow.threads,
          "a narrow leading axis leaves cores idle");
    CHECK(narrow.softmax.fold * 10 % SD_WIDEST_VECTOR == 0,
          "a narrow leading axis leaves lanes idle");
    CHECK(plan_lines(cpu, 1024, 2048, true).softmax.keep,
          "a tile that fits the cache is read twice");
    for (int64_t lines = 10; lines < 1000000; lines *= 10)
        for (int64_t length = 1000; length < 100000000; length *= 10)
            for (int columns = 0; columns < 2; columns++) {
                const sd_cpu_plan plan = plan_lines(cpu, lines, length, columns);
                const int64_t bytes = plan.shared_bytes + plan.threads * plan.thread_bytes;
                CHECK(bytes <= cpu->topology->cache_bytes + 2 * MIB,
                      "%" PRId64 " lines of %" PRId64 " take %" PRId64 " bytes of scratch", lines,
                      length, bytes);
            }
}

static sd_cpu_plan plan_square_product(const sd_cpu *cpu, int64_t n) {
    const sd_dot_problem p = {.m = n, .n = n, .k = n, .batch = {1, 1, {1}, {{0}}}};
    sd_cpu_plan plan = {0};
    sd_cpu_plan_dot(cpu, &p, &plan);
    return plan;
}

static void check_choices(const sd_topology *t) {
    sd_cpu cpu = {.base.threads = t->cores, .topology = t};
    sd_cpu_select_kernels(SD_ISA_ANY, &cpu.kernels);
    CHECK(plan_softmax(&cpu, 1, 64).threads == 1, "a tiny call wakes threads");
    CHECK(plan_softmax(&cpu, 1, 1 << 20).threads == t->cores, "one long row leaves cores idle");
    const int64_t rows_in_cache = t->cache_bytes / 8 / 4096;
    CHECK(!plan_softmax(&cpu, rows_in_cache, 4096).stream,
          "output that fits the cache bypasses it");
    CHECK(plan_softmax(&cpu, rows_in_cache + 1, 4096).stream,
          "output beyond the cache is not streamed");

    check_columns(&cpu);

    const sd_cpu_plan dot = plan_square_product(&cpu, 4096);
    const int64_t packed = dot.packed_columns * SD_DOT_DEPTH * 4;
    CHECK(dot.threads == t->cores, "a large product has %d threads", dot.threads);
    const bool whole_tile = dot.packed_columns == dot.tile_columns;
    CHECK((whole_tile || packed > t->l2_bytes / 4) && packed < t->l2_bytes,
          "packed B is %" PRId64 " bytes", packed);
    CHECK(plan_square_product(&cpu, 40960).thread_bytes <= 4 * MIB,
          "scratch grows with the product");
}

static void a_products_workspace_is_bounded_at_any_thread_count(void) {
    const sd_topology t = {4096, 2 * MIB, 2 * MIB, 64 * MIB, ""};
    sd_cpu cpu = {.topology = &t};
    sd_cpu_select_kernels(SD_ISA_ANY, &cpu.kernels);
    const int64_t rows[] = {1, 8, 64, 700, 100000};
    for (cpu.base.threads = 1; cpu.base.threads <= 4096; cpu.base.threads *= 2)
        for (int i = 0; i < COUNT(rows); i++) {
            const sd_matrix floats = {.type = SOFTDOT_F32, .row_stride = 400000, .unit_stride = 4};
            const sd_dot_problem p = {floats,       floats,      .m = rows[i],
                                      .n = 1000000, .k = 100000, .batch = {1, 1, {1}, {{0}}}};
            sd_cpu_plan plan = {0};
            sd_cpu_plan_dot(&cpu, &p, &plan);
            describe("%d threads, %" PRId64 " rows", cpu.base.threads, rows[i]);
            CHECK(plan.threads * plan.thread_bytes < 510 * MIB, "%d times %" PRId64 " bytes",
                  plan.threads, plan.thread_bytes);
            CHECK(plan.threads >= sd_min(cpu.base.threads, 512), "only %d threads", plan.threads);
        }
}

static void check_machine(const char *synthetic, sd_topology expected) {
#ifdef SD_HAVE_HWLOC
    setenv("HWLOC_SYNTHETIC", synthetic, 1);
    const sd_topology t = sd_read_topology();
    unsetenv("HWLOC_SYNTHETIC");
    CHECK(t.cores == expected.cores && t.l2_bytes == expected.l2_bytes &&
              t.share_bytes == expected.share_bytes && t.cache_bytes == expected.cache_bytes,
          "%d cores, and caches of %" PRId64 ", %" PRId64 " and %" PRId64, t.cores, t.l2_bytes,
          t.share_bytes, t.cache_bytes);
#else
    (void)synthetic;
#endif
    check_choices(&expected);
}

static void two_sockets_with_smt(void) {
    check_machine("pack:2 l3:1(size=33554432) l2:16(size=1048576) core:1 pu:2",
                  (sd_topology){32, MIB, 2 * MIB, 64 * MIB, ""});
}

static void a_small_laptop(void) {
    check_machine("pack:1 l3:1(size=3145728) l2:2(size=262144) core:1 pu:2",
                  (sd_topology){2, MIB / 4, 3 * MIB / 2, 3 * MIB, ""});
}

static void a_small_guest_of_a_large_server(void) {
    check_machine("pack:1 l3:1(size=314572800) l2:2(size=2097152) core:1 pu:1",
                  (sd_topology){2, 2 * MIB, 16 * MIB, 32 * MIB, ""});
}

static void a_shared_l2_and_no_l3(void) {
    check_machine("pack:1 l2:1(size=2097152) core:4 pu:1",
                  (sd_topology){4, MIB / 2, MIB / 2, 2 * MIB, ""});
}

/* `files` holds pairs of a path and its text, up to a NULL. */
static void check_quota(const char *const *files, int64_t expected) {
    char root[] = "/tmp/softdot-XXXXXX", path[256];
    if (!CHECK(mkdtemp(root), "cannot make a folder"))
        return;
    for (int i = 0; files[i]; i += 2) {
        snprintf(path, sizeof path, "%s/%s", root, files[i]);
        for (char *slash = path + sizeof root; (slash = strchr(slash, '/')); *slash++ = '/') {
            *slash = '\0';
            mkdir(path, 0700);
        }
        FILE *file = fopen(path, "w");
        CHECK(file && fputs(files[i + 1], file) >= 0 && fclose(file) == 0, "cannot write %s", path);
    }
    CHECK(sd_quota_cores(root) == expected, "%" PRId64 " cores, not %" PRId64, sd_quota_cores(root),
          expected);
    for (int i = 0; files[i]; i += 2) {
        snprintf(path, sizeof path, "%s/%s", root, files[i]);
        while (strlen(path) >= strlen(root) && remove(path) == 0)
            *strrchr(path, '/') = '\0';
    }
}

static void cgroup_quotas(void) {
    const char *const groups = "proc/self/cgroup";
    check_quota((const char *[]){groups, "0::/\n", "sys/fs/cgroup/cpu.max", "max 100000\n", NULL},
                0);
    check_quota(
        (const char *[]){groups, "0::/\n", "sys/fs/cgroup/cpu.max", "250000 100000\n", NULL}, 3);
    check_quota((const char *[]){groups, "0::/jobs/one\n", "sys/fs/cgroup/jobs/cpu.max",
                                 "200000 100000\n", "sys/fs/cgroup/jobs/one/cpu.max",
                                 "800000 100000\n", NULL},
                2);
    check_quota((const char *[]){groups, "5:cpuset:/\n4:cpu,cpuacct:/docker/abc\n",
                                 "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "50000\n",
                                 "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n", NULL},
                1);
    const char *const mounts[][2] = {
        {"sys/fs/cgroup/cpu/cpu.cfs_quota_us", "sys/fs/cgroup/cpu/cpu.cfs_period_us"},
        {"sys/fs/cgroup/cpuacct,cpu/cpu.cfs_quota_us",
         "sys/fs/cgroup/cpuacct,cpu/cpu.cfs_period_us"}};
    for (int i = 0; i < COUNT(mounts); i++) {
        check_quota((const char *[]){groups, "4:cpuacct,cpu:/\n", mounts[i][0], "200000\n",
                                     mounts[i][1], "100000\n", NULL},
                    2);
        check_quota((const char *[]){groups, "4:cpuacct,cpuset:/\n", mounts[i][0], "200000\n",
                                     mounts[i][1], "100000\n", NULL},
                    0);
    }
    check_quota((const char *[]){groups, "4:cpu:/\n", "sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n",
                                 "sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n", NULL},
                0);
}

const test_case topology_cases[] = {CASE(two_sockets_with_smt),
                                    CASE(a_small_laptop),
                                    CASE(a_small_guest_of_a_large_server),
                                    CASE(a_shared_l2_and_no_l3),
                                    CASE(a_products_workspace_is_bounded_at_any_thread_count),
                                    CASE(cgroup_quotas),
                                    END_OF_CASES};
