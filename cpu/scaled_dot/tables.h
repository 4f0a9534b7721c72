/* What each scale byte does, ready to load. */
#ifndef SOFTDOT_CPU_SCALED_DOT_TABLES_H
#define SOFTDOT_CPU_SCALED_DOT_TABLES_H

#include "cpu/kernels.h"

typedef struct sd_scale_tables {
    /* The low and the high byte of each E2M1 code's scaled value, as BF16. That is exact, so two
     * byte shuffles decode and scale a block. */
    _Alignas(SD_CACHE_LINE) uint8_t e2m1[256][2][16];
    /* The same as whole BF16 values. Then E4M3's magnitudes 0 to 14 and its NaN, and in both halves
     * what turns the exponent of its other codes into BF16's. */
    uint16_t e2m1_bf16[256][16], e4m3_bf16[256][16];
    uint32_t e4m3_exponents[256];
    float value[256];
    float nvfp4[256]; /* the value of a byte that is E4M3 instead */
} sd_scale_tables;

/* Constant once sd_fill_scale_tables has returned. */
extern __attribute__((visibility("hidden"))) sd_scale_tables sd_by_scale;

void sd_fill_scale_tables(void);

#endif
