#include "cpu/kernels.h"

#include "cpu/processor.h"
#include "cpu/scaled_dot/tables.h"

#define INSTALL_FILE(file, name) sd_install_##file##_##name(kernels);

/* Returns false if this build lacks the level. */
static bool install(sd_isa level, sd_cpu_kernels *kernels) {
    switch (level) {
    case SD_ISA_PORTABLE: SD_KERNEL_FILES(INSTALL_FILE, portable) break;
#ifdef SD_HAVE_NEON_LEVEL
    case SD_ISA_NEON: SD_KERNEL_FILES(INSTALL_FILE, neon) break;
#endif
#ifdef SD_HAVE_NEON_DOT
    case SD_ISA_NEON_DOT: sd_install_integers_neon(kernels); break;
#endif
#ifdef SD_HAVE_X86_LEVELS
    case SD_ISA_AVX2: SD_KERNEL_FILES(INSTALL_FILE, avx2) sd_install_integers_avx2(kernels); break;
    case SD_ISA_AVX512: SD_KERNEL_FILES(INSTALL_FILE, avx512) break;
#endif
#ifdef SD_HAVE_AVX512_VNNI
    case SD_ISA_AVX512_VNNI: sd_install_integers_avx512(kernels); break;
#endif
#ifdef SD_HAVE_AVX512_BF16
    case SD_ISA_AVX512_BF16: sd_install_avx512_bf16(kernels); break;
#endif
#ifdef SD_HAVE_AMX
    case SD_ISA_AMX: sd_install_amx(kernels); break;
#endif
    default: return false;
    }
    return true;
}

void sd_cpu_select_kernels(sd_isa cap, sd_cpu_kernels *kernels) {
    sd_fill_scale_tables();
    *kernels = (sd_cpu_kernels){.level = NULL};
    for (sd_isa level = SD_ISA_PORTABLE; level <= cap && level < SD_ISA_ANY; level++)
        if ((level == cap || sd_level_pays(level)) && sd_can_run(level) && install(level, kernels))
            kernels->level = sd_isa_name(level);
}
