#include "cpu/kernels.h"

#include "cpu/scaled_dot/tables.h"

#define INSTALL_FILE(file, name) sd_install_##file##_##name(kernels),
#define INSTALL(name) (SD_KERNEL_FILES(INSTALL_FILE, name) kernels->level = #name)

#ifdef SD_HAVE_X86_LEVELS
#include <cpuid.h>

static bool has_avx2(void) {
    unsigned a, b, c = 0, d;
    __get_cpuid(1, &a, &b, &c, &d);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (c & bit_F16C);
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}
#endif

void sd_cpu_select_kernels(sd_isa cap, sd_cpu_kernels *kernels) {
    sd_fill_scale_tables();
    *kernels = (sd_cpu_kernels){.level = NULL};
    INSTALL(portable);
#ifdef SD_HAVE_X86_LEVELS
    if (cap < SD_ISA_AVX2 || !has_avx2())
        return;
    INSTALL(avx2);
    sd_install_integers_avx2(kernels);
    if (cap >= SD_ISA_AVX512 && has_avx512())
        INSTALL(avx512);
#elif defined(SD_HAVE_NEON_LEVEL)
    if (cap >= SD_ISA_NEON)
        INSTALL(neon);
#else
    (void)cap;
#endif
}
