#include "cpu/quota.h"

#include <stdio.h>
#include <stdlib.h>

#include "backends/formats.h"

#define LONGEST_PATH 1024

static FILE *open_in(const char *folder, const char *name) {
    char path[4 * LONGEST_PATH];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return fopen(path, "re");
}

/* The first two numbers of a file; 0 for each that is missing, or is a word such as "max". */
static void read_numbers(const char *folder, const char *name, int64_t *numbers) {
    char line[64] = "", *rest;
    FILE *file = open_in(folder, name);
    if (file) {
        if (!fgets(line, sizeof line, file))
            line[0] = '\0';
        fclose(file);
    }
    numbers[0] = strtoll(line, &rest, 10);
    numbers[1] = strtoll(rest, NULL, 10);
}

static int64_t cores_of_group(const char *folder) {
    int64_t limit[2], period[2];
    read_numbers(folder, "cpu.max", limit);
    if (limit[0] <= 0) {
        read_numbers(folder, "cpu.cfs_quota_us", limit);
        read_numbers(folder, "cpu.cfs_period_us", period);
        limit[1] = period[0];
    }
    return limit[0] > 0 && limit[1] > 0 ? sd_ceil_div(limit[0], limit[1]) : 0;
}

static int64_t tighter(int64_t a, int64_t b) {
    return a && b ? sd_min(a, b) : sd_max(a, b);
}

/* A group is bound by its ancestors too. Inside a container only the top one may exist. */
static int64_t cores_of_branch(const char *root, const char *mount, const char *group) {
    char folder[3 * LONGEST_PATH];
    const size_t top = strlen(root) + strlen(mount);
    snprintf(folder, sizeof folder, "%s%s%s", root, mount, group);
    int64_t cores = 0;
    for (char *end = strchr(folder, '\0'); end && end >= folder + top; end = strrchr(folder, '/')) {
        *end = '\0';
        cores = tighter(cores, cores_of_group(folder));
    }
    return cores;
}

static bool lists_cpu(const char *controllers) {
    char framed[LONGEST_PATH + 2];
    snprintf(framed, sizeof framed, ",%s,", controllers);
    return strstr(framed, ",cpu,") != NULL;
}

/* Version 1 is mounted under the list of its controllers, and most systems add the link "cpu". */
static int64_t cores_of_hierarchy(const char *root, const char *controllers, const char *group) {
    char mount[LONGEST_PATH + 16];
    snprintf(mount, sizeof mount, "/sys/fs/cgroup%s%s", *controllers ? "/" : "", controllers);
    if (!*controllers)
        return cores_of_branch(root, mount, group);
    return lists_cpu(controllers) ? tighter(cores_of_branch(root, mount, group),
                                            cores_of_branch(root, "/sys/fs/cgroup/cpu", group))
                                  : 0;
}

int64_t sd_quota_cores(const char *root) {
    FILE *file = open_in(root, "proc/self/cgroup");
    if (!file)
        return 0;
    int64_t cores = 0;
    /* Each line is "number:controllers:group". Version 2 names no controllers. */
    for (char line[LONGEST_PATH]; fgets(line, sizeof line, file);) {
        line[strcspn(line, "\n")] = '\0';
        char *controllers = strchr(line, ':');
        char *group = controllers ? strchr(controllers + 1, ':') : NULL;
        if (!group)
            continue;
        *group = '\0';
        cores = tighter(cores, cores_of_hierarchy(root, controllers + 1, group + 1));
    }
    fclose(file);
    return cores;
}
