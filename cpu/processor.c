#define _DEFAULT_SOURCE /* NOLINT(bugprone-reserved-identifier): for syscall */
#include "cpu/processor.h"

#ifdef SD_HAVE_X86_LEVELS
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>

#define CPUID_F16C (1U << 29)     /* leaf 1, ECX */
#define CPUID_AMX_BF16 (5U << 22) /* leaf 7, EDX: with the tile registers themselves */

static bool has_avx2(void) {
    unsigned a, b, c = 0, d;
    __get_cpuid(1, &a, &b, &c, &d);
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && (c & CPUID_F16C);
}

static bool has_avx512(void) {
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl") && has_avx2();
}

/* Linux refuses if it is older than 5.16, or if a signal stack is too small for these registers. */
static bool may_use_amx(void) {
#ifdef __linux__
    const long request_permission = 0x1023, tile_data = 18;
    unsigned a, b, c, d = 0;
    __get_cpuid_count(7, 0, &a, &b, &c, &d);
    return (d & CPUID_AMX_BF16) == CPUID_AMX_BF16 &&
           syscall(SYS_arch_prctl, request_permission, tile_data) == 0;
#else
    return false;
#endif
}

bool sd_can_run(sd_isa level) {
    switch (level) {
    case SD_ISA_AVX2: return has_avx2();
    case SD_ISA_AVX512: return has_avx512();
    case SD_ISA_AVX512_VNNI: return has_avx512() && __builtin_cpu_supports("avx512vnni");
#ifdef SD_HAVE_AVX512_BF16
    case SD_ISA_AVX512_BF16: return has_avx512() && __builtin_cpu_supports("avx512bf16");
#endif
    case SD_ISA_AMX: return has_avx512() && may_use_amx();
    default: return level == SD_ISA_PORTABLE;
    }
}

/* Intel's cores multiply floats faster than they do pairs of bf16. */
bool sd_level_pays(sd_isa level) {
    return level != SD_ISA_AVX512_BF16 || !__builtin_cpu_is("intel");
}

#else
#if defined(SD_HAVE_NEON_DOT) && defined(__linux__)
#include <sys/auxv.h>
#endif

bool sd_can_run(sd_isa level) {
#ifdef HWCAP_ASIMDDP
    if (level == SD_ISA_NEON_DOT)
        return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
    return level == SD_ISA_PORTABLE || level == SD_ISA_NEON;
}

bool sd_level_pays(sd_isa level) {
    (void)level;
    return true;
}

#endif
