/* Which kernels the cases have reached. */
#include "cuda/plan.h"
#include "tests/harness/test.h"

static const char *reached[128];
static int reached_count;

bool was_reached(const char *name) {
    for (int i = 0; i < reached_count; i++)
        if (strcmp(reached[i], name) == 0)
            return true;
    return false;
}

void note_kernel(const char *name) {
    if (!was_reached(name) && reached_count < COUNT(reached))
        reached[reached_count++] = name;
}

void forget_kernels(void) {
    reached_count = 0;
}

static bool can_run(const sd_cuda_variant *v) {
    return v->scope != SD_SCOPE_CLUSTER || strcmp(target_level, "sm90") == 0;
}

/* Returns whether the name has the prefix. */
static bool check_kernel(const char *name, const char *prefix, bool runs_here) {
    const bool matches = strncmp(name, prefix, strlen(prefix)) == 0;
    CHECK(!matches || !runs_here || was_reached(name), "no case reached the kernel %s", name);
    return matches;
}

void check_reached(const char *prefix) {
    static const char *const cpu_kernels[] = {"softmax_short_rows",
                                              "softmax_rows",
                                              "softmax_rows_split",
                                              "softmax_columns",
                                              "softmax_columns_split",
                                              "softmax_columns_twice",
                                              "softmax_f64",
                                              "softmax_f64_scalar",
                                              "quantize",
                                              "dequantize",
                                              "fp8_quantize",
                                              "dot_stream",
                                              "dot_stream_across",
                                              "dot_packed",
                                              "dot_packed_swapped"};
    describe("kernel coverage");
    bool exists = false;
    for (int i = 0; !golden && i < COUNT(cpu_kernels); i++)
        exists |= check_kernel(cpu_kernels[i], prefix, true);
    const bool integers = !strncmp(target_level, "avx", 3) || !strcmp(target_level, "neon_dot");
    const bool bf16 = !strcmp(target_level, "avx512_bf16") || !strcmp(target_level, "amx");
    exists |= !golden && check_kernel("dot_integers", prefix, integers);
    exists |= !golden && check_kernel("dot_bf16", prefix, bf16);
    exists |= !golden && check_kernel("dot_bf16_swapped", prefix, bf16);
    for (const sd_cuda_variant *v = sd_cuda_variants; golden && v->name; v++)
        exists |= !v->options && check_kernel(v->name, prefix, can_run(v));
    CHECK(exists, "no kernel's name starts with %s", prefix);
}

void check_options_reached(void) {
    describe("kernel coverage");
    for (const sd_cuda_variant *v = sd_cuda_variants; v->name; v++)
        check_kernel(v->name, "", v->options && can_run(v));
}
